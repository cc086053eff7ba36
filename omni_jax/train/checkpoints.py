"""Starting, resuming and saving a run."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import jax
from etils import epath
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from omni_jax.data.plans import Position
from omni_jax.errors import UserError
from omni_jax.model.state import weights_of
from omni_jax.train.metrics import METRICS
from omni_jax.train.trainer import Trainer
from omni_jax.weights.run import CHECKPOINTS, INHERITED, RECORD, RunRecord, SavedRun, latest_step


@dataclass(frozen=True)
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    examples: int = 0
    broken_examples: int = 0

    @classmethod
    def of(cls, run: SavedRun | None) -> Self:
        if run is None:
            return cls()
        raw = run.load(progress=None)["progress"]
        return cls(**raw | {"position": Position(**raw["position"])})


def run_to_resume(folder: epath.Path, record: RunRecord) -> SavedRun | None:
    """The run in `folder`, if it has a checkpoint and `record` continues it."""
    if not (folder / RECORD).exists():
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output {folder} is a file; training needs a folder.")
        for name in (METRICS, CHECKPOINTS, INHERITED, "config.json"):
            if (folder / name).exists():
                raise UserError(f"{folder} holds {name} but no {RECORD}, so it is not a run. Choose another --output.")
        return None
    if latest_step(folder) is None:
        return None
    run = SavedRun.open(folder)

    def facts(record: RunRecord) -> dict[str, Any]:
        return {
            "another model": record.base_fingerprint,
            **{f"other {name}": value for name, value in record.identity.items()},
            "other LoRA settings": record.lora,
            "other trained parts": record.trained,
        }

    before = facts(run.record)
    if changed := [fact for fact, value in facts(record).items() if before.get(fact) != value]:
        raise UserError(
            f"Cannot resume {folder} from step {run.step}: it was started with {' and '.join(changed)}. "
            f"Restore what its {RECORD} records, or choose another --output."
        )
    return run


class Checkpoints:
    """Saves in the background. Leaving the `with` block waits for the last save."""

    def __init__(self, folder: epath.Path, record: RunRecord, trainer: Trainer, keep: int) -> None:
        if jax.process_index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            kind, kernels = jax.local_devices()[0].device_kind, trainer.frozen.execution.kernels
            replace(record, device_kind=kind, kernels=kernels).write(folder)
        multihost_utils.sync_global_devices("run record")
        if record.inherited and latest_step(folder) is None:
            frozen = weights_of(trainer.frozen)
            inherited = {"weights": {path: frozen[path] for path in record.inherited}}
            ocp.save_checkpointables(folder / INHERITED, inherited, overwrite=True)
        self._trainer = trainer
        self._checkpointer = ocp.training.Checkpointer(
            folder / CHECKPOINTS,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None or jax.process_count() == 1:  # after a failure, other hosts may never reach the barrier
            self._checkpointer.close()

    def wait(self) -> None:
        self._checkpointer.wait()

    def save(self, progress: Progress) -> None:
        contents = {
            "weights": self._trainer.changing,
            "moments": self._trainer.state.moments._asdict(),
            "progress": asdict(progress),
        }
        self._checkpointer.save_checkpointables_async(progress.step, contents, force=True)
