"""A run's folder: its record, and the weights that differ from its base checkpoint."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Self

from etils import epath
from orbax.checkpoint import v1 as ocp

from omni_jax.config import FrameRule, Json
from omni_jax.errors import UserError, first_cause
from omni_jax.model.state import Weights
from omni_jax.ops.kernels import Kernels
from omni_jax.paths import in_bucket
from omni_jax.weights.checksums import verify
from omni_jax.weights.conventions import BaseFiles, Conventions
from omni_jax.weights.lora import Lora

FORMAT_VERSION = 2
RECORD = "run.json"
CHECKPOINTS = "checkpoints"  # STEP/weights holds what this run trains
INHERITED = "inherited"  # what an earlier run trained and this one leaves frozen; written once
DAMAGED = "damaged"  # checkpoints that a resume passed over


@dataclass(frozen=True)
class RunRecord:
    base: str  # the checkpoint's folder or Hub id
    base_fingerprint: str
    lora: Lora
    trained: tuple[str, ...]  # paths of weights
    inherited: tuple[str, ...]
    identity: dict[str, Any]  # what a resume must leave unchanged
    conventions: Conventions = field(default_factory=Conventions)
    # Format 1 has none of the next four. Such a run gains them when it resumes.
    base_files: BaseFiles | None = None
    data_contents: dict[str, str] = field(default_factory=dict)  # digests of the rows and of their media
    keep_checkpoints: int | None = None
    flags: Json = field(default_factory=dict)  # of the last start
    # Of the last start. A resume on the same kind of device keeps these kernels, and so rounds as the run did.
    device_kind: str | None = None
    kernels: Kernels | None = None

    @property
    def chat_template(self) -> str | None:
        """The one that the run is trained with."""
        return self.conventions.chat_template or (self.base_files.chat_template if self.base_files else None)

    def write(self, folder: epath.Path) -> None:
        draft = folder / f"{RECORD}.tmp"
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1))
        draft.replace(folder / RECORD)

    @classmethod
    def read(cls, folder: epath.Path) -> Self:
        try:
            raw = json.loads((folder / RECORD).read_bytes())
            if (version := raw["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise UserError(
                    f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}. "
                    "Upgrade omni_jax."
                )
            return cls._from_json(_from_format_1(raw) if version == 1 else raw)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(
                f"{folder / RECORD} is damaged, or is another program's file ({error!r}). It is left as it is."
            ) from None

    @classmethod
    def _from_json(cls, raw: Json) -> Self:
        kernels = raw.get("kernels")
        return cls(
            base=raw["base"],
            base_fingerprint=raw["base_fingerprint"],
            lora=Lora(**raw["lora"] | {"targets": tuple(raw["lora"]["targets"])}) if raw["lora"]["rank"] else Lora(),
            trained=tuple(raw["trained"]),
            inherited=tuple(raw["inherited"]),
            identity=dict(raw["identity"]),
            conventions=Conventions.from_json(raw["conventions"]),
            base_files=BaseFiles(**raw["base_files"]) if raw["base_files"] else None,
            data_contents=dict(raw["data_contents"]),
            keep_checkpoints=raw["keep_checkpoints"],
            flags=dict(raw["flags"]),
            device_kind=raw.get("device_kind"),
            kernels=Kernels(**{op: str(name) for op, name in dict(kernels).items()}) if kernels else None,
        )


def _from_format_1(raw: Json) -> Json:
    """Those runs all took the frames nearest to the ticks of a clock."""
    conventions = dataclasses.asdict(Conventions(FrameRule(fps=2.0, most=256, spacing="nearest")))
    return raw | {
        "conventions": conventions,
        "base_files": None,
        "data_contents": {},
        "keep_checkpoints": None,
        "flags": {},
    }


def saved_steps(folder: epath.Path) -> list[int]:
    """The newest first. Orbax gives a step's folder its name, or in a bucket its commit file, once it is written."""
    if not (folder / CHECKPOINTS).exists():
        return []
    paths = [path for path in (folder / CHECKPOINTS).iterdir() if path.name.isdigit()]
    written = [path for path in paths if not in_bucket(path) or ocp.is_orbax_checkpoint(path)]
    return sorted((int(path.name) for path in written), reverse=True)


def latest_step(folder: epath.Path) -> int | None:
    return max(saved_steps(folder), default=None)


def _load(checkpoint: epath.Path, targets: dict[str, Any]) -> dict[str, Any]:
    try:
        return ocp.load_checkpointables(checkpoint, targets)
    except Exception as error:  # Orbax wraps what TensorStore raises in a plain Exception
        raise UserError(f"Cannot read the checkpoint {checkpoint}: {first_cause(error)}.") from None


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
    def checkpoint(self) -> epath.Path:
        return self.folder / CHECKPOINTS / str(self.step)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.record.trained + self.record.inherited

    def fingerprint(self) -> str:
        """Tells this checkpoint from any other, even from one that a later run saved in the same place."""
        saved = ocp.checkpointables_metadata(self.checkpoint)
        return f"step {self.step}, saved at {saved.init_timestamp_nsecs}"

    def verify_weights(self) -> None:
        verify(self.checkpoint, ["weights"])
        self.verify_inherited()

    def verify_inherited(self) -> None:
        if self.record.inherited:
            verify(self.folder / INHERITED, ["weights"])

    def load(self, **targets: Any) -> dict[str, Any]:
        return _load(self.checkpoint, targets)

    def read_weights(self, targets: Weights) -> Weights:
        """Those of `targets` that this run holds, in the targets' dtypes and shardings."""
        weights: Weights = {}
        places = {self.checkpoint: self.record.trained, self.folder / INHERITED: self.record.inherited}
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        with context:
            for place, paths in places.items():
                if wanted := {path: targets[path] for path in paths if path in targets}:
                    weights |= _load(place, {"weights": wanted})["weights"]
        return weights
