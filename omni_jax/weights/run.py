"""A run's folder: its record, and the weights that differ from its base checkpoint."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Self

from etils import epath
from orbax.checkpoint import v1 as ocp

from omni_jax.errors import UserError
from omni_jax.model.state import Weights
from omni_jax.ops.kernels import Kernels
from omni_jax.weights.lora import Lora

FORMAT_VERSION = 1
RECORD = "run.json"
CHECKPOINTS = "checkpoints"  # STEP/weights holds what this run trains
INHERITED = "inherited"  # what an earlier run trained and this one leaves frozen; written once


@dataclass(frozen=True)
class RunRecord:
    base: str  # the checkpoint's folder or Hub id
    base_fingerprint: str
    lora: Lora
    trained: tuple[str, ...]  # paths of weights
    inherited: tuple[str, ...]
    identity: dict[str, Any]  # what a resume must leave unchanged
    # Of the last start. A resume on the same kind of device keeps these kernels, and so rounds as the run did.
    device_kind: str | None = None
    kernels: Kernels | None = None

    def write(self, folder: epath.Path) -> None:
        draft = folder / f"{RECORD}.tmp"
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1))
        draft.replace(folder / RECORD)

    @classmethod
    def read(cls, folder: epath.Path) -> Self:
        try:
            raw = json.loads((folder / RECORD).read_bytes())
            if (version := raw["format_version"]) != FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade omni_jax."
                )
            lora = Lora(**raw["lora"] | {"targets": tuple(raw["lora"]["targets"])}) if raw["lora"]["rank"] else Lora()
            return cls(
                raw["base"],
                raw["base_fingerprint"],
                lora,
                tuple(raw["trained"]),
                tuple(raw["inherited"]),
                raw["identity"],
                raw.get("device_kind"),
                Kernels(**{op: str(name) for op, name in dict(raw["kernels"]).items()}) if raw.get("kernels") else None,
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder / RECORD} is damaged: {error!r}") from None


def latest_step(folder: epath.Path) -> int | None:
    """Orbax gives a step's folder its name, or on GCS its commit file, only once it is whole."""
    if not (folder / CHECKPOINTS).exists():
        return None
    steps = sorted((int(path.name) for path in (folder / CHECKPOINTS).iterdir() if path.name.isdigit()), reverse=True)
    return next((step for step in steps if ocp.is_orbax_checkpoint(folder / CHECKPOINTS / str(step))), None)


@dataclass(frozen=True)
class SavedRun:
    folder: epath.Path
    record: RunRecord
    step: int

    @classmethod
    def open(cls, folder: epath.Path) -> Self:
        record, step = RunRecord.read(folder), latest_step(folder)
        if step is None:
            raise UserError(f"The run in {folder} has not saved a checkpoint yet.")
        return cls(folder, record, step)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.record.trained + self.record.inherited

    def load(self, **targets: Any) -> dict[str, Any]:
        return ocp.load_checkpointables(self.folder / CHECKPOINTS / str(self.step), targets)

    def read_weights(self, targets: Weights) -> Weights:
        """Those of `targets` that this run holds, in the targets' dtypes and shardings."""
        weights: Weights = {}
        places = {
            self.folder / CHECKPOINTS / str(self.step): self.record.trained,
            self.folder / INHERITED: self.record.inherited,
        }
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        with context:
            for place, paths in places.items():
                if wanted := {path: targets[path] for path in paths if path in targets}:
                    weights |= ocp.load_checkpointables(place, {"weights": wanted})["weights"]
        return weights
