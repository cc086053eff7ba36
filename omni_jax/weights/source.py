"""What `--model` names: a checkpoint, or a run on top of one."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.model.layers import Execution
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, placed_shapes, weights_of, with_weights
from omni_jax.weights.files import Stored, checkpoint_folder, fingerprint, stored_tensors
from omni_jax.weights.load import check_tensors, read_weights, stored_dtypes
from omni_jax.weights.lora import Lora, add_adapters, initial_adapters, is_adapter
from omni_jax.weights.run import RECORD, SavedRun


def absolute_path(path: str) -> epath.Path:
    """A local path, or a gs:// one."""
    return epath.Path(path if "://" in path else Path(path).expanduser().resolve())


@dataclass(frozen=True)
class Source:
    base: str  # an absolute folder or a Hub id
    folder: Path  # of the base checkpoint, with the tokenizer
    config: OmniConfig
    run: SavedRun | None
    has_weights: bool  # planning and checking need only the JSON files

    @classmethod
    def open(cls, model: str, *, weights: bool = True) -> Self:
        run = SavedRun.open(absolute_path(model)) if (absolute_path(model) / RECORD).exists() else None
        base = run.record.base if run else model
        if run and base.startswith("/") and not Path(base).is_dir():
            raise UserError(
                f'The run {model} stands on {base}, which is gone. Put its new place in "base" in {RECORD}.'
            )
        folder = checkpoint_folder(base, weights=weights)
        source = cls(
            str(folder) if Path(base).expanduser().is_dir() else base,
            folder,
            OmniConfig.from_folder(folder),
            run,
            weights,
        )
        if run and weights and source.fingerprint != run.record.base_fingerprint:
            raise UserError(f"The run {model} was trained from {base}, whose weights have changed since.")
        return source

    @functools.cached_property
    def stored(self) -> dict[str, Stored]:
        return stored_tensors(self.folder)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.stored)

    @property
    def lora(self) -> Lora:
        return self.run.record.lora if self.run else Lora()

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
            dtypes = stored_dtypes(base, self.stored)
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
        rest = {path: target for path, target in targets.items() if path not in weights}
        weights |= initial_adapters({path: rest[path] for path in rest if is_adapter(path)}, seed)
        return weights | read_weights({path: rest[path] for path in rest if not is_adapter(path)}, self.stored)

    def load(self, execution: Execution) -> Omni:
        """The model with its weights, on the current mesh."""
        model = self.build(execution)
        return with_weights(model, self.read(self.targets(model, jax.sharding.get_mesh())))
