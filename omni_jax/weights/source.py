"""What `--model` names: a checkpoint, a PEFT adapter on top of one, or a run on top of either."""

import functools
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.inputs.template import stored_template
from omni_jax.model.layers import Execution
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, placed_shapes, weights_of, with_weights
from omni_jax.paths import absolute_path
from omni_jax.weights.conventions import BaseFiles, Conventions
from omni_jax.weights.files import Stored, fingerprint, locate, metadata_of, stored_tensors, tensors_in, weight_files
from omni_jax.weights.load import as_stored, check_tensors, read_weights, stored_dtypes
from omni_jax.weights.lora import Lora, add_adapters, initial_adapters, is_adapter
from omni_jax.weights.peft import ADAPTER_CONFIG, PeftAdapter, adapter_base
from omni_jax.weights.run import RECORD, SavedRun


def _require_present(base: str, model: str, setting: str) -> None:
    if base.startswith("/") and not Path(base).is_dir():
        raise UserError(f"{model} stands on {base}, which is gone. Put its new place in {setting}.")


@dataclass(frozen=True)
class Source:
    base: str  # the absolute folder or Hub id of the checkpoint or the PEFT adapter
    folder: Path  # of the base checkpoint, with the tokenizer
    config: OmniConfig
    run: SavedRun | None
    has_weights: bool  # planning and checking need only the JSON files
    adapter: PeftAdapter | None = None
    revision: str | None = None  # the commit of `base`, if that is a Hub id
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def open(cls, model: str | os.PathLike[str], *, weights: bool = True) -> Self:
        model = os.fspath(model)
        run = SavedRun.open(absolute_path(model)) if (absolute_path(model) / RECORD).exists() else None
        base = run.record.base if run else model
        if run:
            _require_present(base, model, f'"base" in {RECORD}')
        trained_from = run.record.base_files if run else None
        named = locate(base, weights=weights, revision=trained_from.revision if trained_from else None)
        folder = named.folder
        if is_peft := (named.folder / ADAPTER_CONFIG).exists():
            _require_present(adapter_base(named.folder), base, f'"base_model_name_or_path" in {ADAPTER_CONFIG}')
            folder = locate(adapter_base(named.folder), weights=weights).folder
        config, files = OmniConfig.from_folder(folder), weight_files(folder)
        if is_whole := weights or all(file.exists() for file in files):
            config = as_stored(config, stored_tensors(folder))
        adapter = PeftAdapter.read(named.folder, config) if is_peft else None

        if run:
            conventions = replace(run.record.conventions, chat_template=run.record.chat_template)
        elif adapter:
            exported = Conventions.from_metadata(metadata_of(adapter.file))
            conventions = replace(exported, chat_template=stored_template(named.folder))
        else:
            conventions = Conventions.from_metadata(metadata_of(files[0]) if is_whole else {})
        config = replace(config, frames=conventions.frames)
        source = cls(named.name, folder, config, run, weights, adapter, named.revision, conventions)
        if run and weights:
            source._check_run(run, model)
        return source

    def _check_run(self, run: SavedRun, model: str) -> None:
        if self.fingerprint != run.record.base_fingerprint:
            raise UserError(f"The run {model} was trained from {self.base}, whose weights have changed since.")
        if run.record.base_files and (changes := self.base_files.changes_since(run.record.base_files)):
            raise UserError(f"The run {model} was trained with {' and '.join(changes)} than {self.base} has now.")
        run.verify_weights()

    @functools.cached_property
    def base_files(self) -> BaseFiles:
        return BaseFiles.read(self.folder, self.revision)

    @functools.cached_property
    def stored(self) -> dict[str, Stored]:
        return stored_tensors(self.folder)

    @functools.cached_property
    def current(self) -> dict[str, Stored]:
        """`stored`, with the tensors that an adapter replaces."""
        return self.stored | (self.adapter.whole if self.adapter else {})

    @functools.cached_property
    def fingerprint(self) -> str:
        adapted = tensors_in(self.adapter.file) if self.adapter else []
        return fingerprint(self.stored | {tensor.name: tensor for tensor in adapted})

    @functools.cached_property
    def paths(self) -> frozenset[str]:
        """The weights that the run or the adapter holds."""
        return frozenset([*(self.run.paths if self.run else ()), *(self.adapter.factors if self.adapter else ())])

    @property
    def lora(self) -> Lora:
        return self.run.record.lora if self.run else self.adapter.lora if self.adapter else Lora()

    def build(self, execution: Execution, lora: Lora | None = None) -> Omni:
        """The model as shapes, with this source's adapters unless `lora` gives others."""
        model = Omni(self.config, execution)
        add_adapters(model, lora or self.lora)
        return model

    def targets(self, model: Omni, mesh: Mesh, float32: Collection[str] = ()) -> Weights:
        """Each weight's shape, dtype and place. Those not in `float32` stay as stored, except that a run's master
        copies of matrices are read in the dtype that they compute in."""
        base = Omni(self.config)
        if self.has_weights:
            check_tensors(base, self.stored)
            dtypes = stored_dtypes(base, self.current)
        else:  # as released
            dtypes = {
                path: jnp.dtype(jnp.bfloat16) for path in weights_of(base) if not path.endswith("correction_bias")
            }
        for path in self.run.paths if self.run else ():
            is_matrix = path.endswith(("_proj.weight", "embeddings", "lm_head"))
            dtypes[path] = jnp.dtype(model.execution.dtype if is_matrix else jnp.float32)
        return placed_shapes(model, mesh, {path: dtype for path, dtype in dtypes.items() if path not in float32})

    def read(self, targets: Weights, seed: int = 0) -> Weights:
        """`seed` starts the adapters that this source does not have."""
        weights = self.run.read_weights(targets) if self.run else {}
        for path, factor in self.adapter.factors.items() if self.adapter else ():
            if path in targets and path not in weights:
                weights[path] = jax.make_array_from_callback(factor.shape, targets[path].sharding, factor.__getitem__)
        rest = {path: target for path, target in targets.items() if path not in weights}
        weights |= initial_adapters({path: rest[path] for path in rest if is_adapter(path)}, seed)
        return weights | read_weights({path: rest[path] for path in rest if not is_adapter(path)}, self.current)

    def read_on_host(self, shapes: Weights) -> Weights:
        """Some of `paths`, as float32 NumPy arrays."""
        targets = {path: np.broadcast_to(np.float32(0), shape.shape) for path, shape in shapes.items()}
        factors = self.adapter.factors if self.adapter else {}
        trained = self.run.read_weights(targets) if self.run else {}
        return {path: factors[path] for path in shapes if path in factors} | trained

    def load(self, execution: Execution) -> Omni:
        """The model with its weights, on the current mesh."""
        model = self.build(execution)
        return with_weights(model, self.read(self.targets(model, jax.sharding.get_mesh())))
