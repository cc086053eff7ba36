"""Whether a folder holds a run that this job continues, and from which checkpoint."""

import logging
from dataclasses import dataclass, field
from typing import Any, Self

from etils import epath

from omni_jax.data.dataset import Dataset
from omni_jax.data.plans import Position
from omni_jax.errors import UserError
from omni_jax.train.metrics import METRICS, read_metrics
from omni_jax.weights.checksums import DamagedCheckpoint, verify
from omni_jax.weights.peft import ADAPTER_CONFIG
from omni_jax.weights.run import CHECKPOINTS, INHERITED, RECORD, RunRecord, SavedRun, saved_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    examples: int = 0
    broken_examples: int = 0
    learning_rate: float | None = None  # of the last step

    @classmethod
    def of(cls, run: SavedRun | None) -> Self:
        if run is None:
            return cls()
        raw = run.load(progress=None)["progress"]
        if "learning_rate" not in raw:  # format 1 has it only among the metrics
            lines = {line["step"]: line for line in read_metrics(run.folder)}
            raw["learning_rate"] = lines.get(run.step, {}).get("learning_rate")
        return cls(**raw | {"position": Position(**raw["position"])})


def _facts(record: RunRecord) -> dict[str, Any]:
    frames = record.conventions.frames
    return {
        "another model": record.base_fingerprint,
        **{f"other {name}": value for name, value in record.identity.items()},
        "other LoRA settings": record.lora,
        "other trained parts": record.trained,
        "other --video_fps": frames.fps,
        "other --video_frames": frames.most,
        "other --video_spacing": frames.spacing,
    }


def _changes(before: RunRecord, now: RunRecord, dataset: Dataset | None) -> list[str]:
    old = _facts(before)
    changes = [fact for fact, value in _facts(now).items() if old.get(fact) != value]
    if dataset and before.data_contents and (details := dataset.changes_since(before.data_contents)):
        changes = [*(fact for fact in changes if fact != "other data"), f"other data ({'; '.join(details)})"]
    if before.base_files and now.base_files:
        changes += now.base_files.changes_since(before.base_files)
        changes += ["another chat template"] * (now.chat_template != before.chat_template)
        if not changes and now.conventions.thinking != before.conventions.thinking:  # other data may change it too
            changes.append("other --thinking")
    elif now.conventions.chat_template != before.conventions.chat_template:
        changes.append("another chat template")
    return changes


def _newest_whole(folder: epath.Path, record: RunRecord, steps: list[int]) -> SavedRun:
    damage = []
    for step in steps:
        run = SavedRun(folder, record, step)
        try:
            verify(run.checkpoint, ["weights", "moments"], ["progress"])
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        run.verify_inherited()
        if damage:
            log.warning("%s Resuming from step %d instead.", " ".join(damage), step)
        return run
    raise UserError(f"Cannot resume {folder}, which has no whole checkpoint. {' '.join(damage)}")


def run_to_resume(folder: epath.Path, record: RunRecord, dataset: Dataset | None = None) -> SavedRun | None:
    """The run in `folder`, if it has a checkpoint and `record` continues it. Nothing is written."""
    if not (folder / RECORD).exists():
        for name in (METRICS, CHECKPOINTS, INHERITED, "config.json", ADAPTER_CONFIG):
            if (folder / name).exists():
                raise UserError(f"{folder} holds {name} but no {RECORD}, so it is not a run. Choose another --output.")
        return None
    before, steps = RunRecord.read(folder), saved_steps(folder)
    if not steps:
        return None
    if changes := _changes(before, record, dataset):
        advice = f"Restore what its {RECORD} records, or choose another --output."
        if "other data" in changes and not before.data_contents:
            advice += f" If the data is the same, release 0.1.0 misread some rows. Train on with --model {folder}."
        raise UserError(
            f"Cannot resume {folder} from step {steps[0]}: it was started with {' and '.join(changes)}. {advice}"
        )
    for flag, value in record.flags.items():
        if before.flags.get(flag, value) != value:
            log.warning("%s was %s, and is now %s.", flag, before.flags[flag], value)
    return _newest_whole(folder, before, steps)
