"""Export a model for transformers, vLLM, TensorRT-LLM or PEFT."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from omni_jax.api.session import required
from omni_jax.config import FrameRule
from omni_jax.errors import UserError, require_positive
from omni_jax.model.omni import Omni
from omni_jax.paths import in_bucket
from omni_jax.weights.conventions import Conventions
from omni_jax.weights.export import write_checkpoint, write_peft
from omni_jax.weights.load import check_tensors
from omni_jax.weights.merge import Rounding
from omni_jax.weights.source import Source

log = logging.getLogger(__name__)

_WORRYING_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    model: str | None = None
    """A run's output folder (local or gs://), a PEFT adapter, a checkpoint's folder or a Hub id."""
    output: str | None = None
    """A new local folder."""
    format: Literal["hf", "peft"] = "hf"
    """hf is a whole checkpoint with adapters merged. peft is the adapters alone."""
    adapter_layout: Literal["vllm", "transformers"] | None = None
    """Which program a peft export is for, as the two store experts differently. By default vLLM, if it can serve it."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """By default each tensor keeps the dtype of its source, which for adapters is float32."""
    shard_gigabytes: float = 5.5
    """The largest file to write. Memory follows this, not the model."""

    def __post_init__(self) -> None:
        require_positive(self, "shard_gigabytes")
        if self.adapter_layout and self.format != "peft":
            raise UserError("--adapter_layout needs --format peft.")


def _new_folder(output: str) -> Path:
    if in_bucket(output):
        raise UserError(f"--output {output} is not a local path. Export to a local folder, then copy it.")
    folder = Path(output).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--output {output} already exists, and an export never overwrites. Name a new folder.")
    return folder


def _report(rounding: Rounding) -> None:
    if not rounding.changed_tensors:
        return
    log.info(
        "Rounding error of the %d changed tensors: %.2f%% of the change's norm, and at most %.3g in a weight.",
        *(rounding.changed_tensors, 100 * rounding.share, rounding.largest_error),
    )
    if rounding.worst_tensor:
        log.info("The worst is %s, with %.2f%%.", rounding.worst_tensor, 100 * rounding.worst_share)
    if rounding.share > _WORRYING_SHARE:
        log.warning("Rounding loses much of what was learned. --dtype float32 keeps it, as does an unmerged adapter.")


def _advise(conventions: Conventions) -> None:
    """This project's commands read these from the export. Other engines must be told."""
    if conventions.thinking is False:
        log.info(
            "It was trained without reasoning. Ask other engines with enable_thinking false in chat_template_kwargs."
        )
    frames = conventions.frames
    if frames.spacing == "nearest":
        log.info("It was trained with --video_spacing nearest. vLLM takes other frames from a video.")
    elif frames != FrameRule():
        log.info("It was trained on %g video frames a second, and at most %d. Serve it so.", frames.fps, frames.most)


def export(settings: ExportSettings) -> Rounding:
    """The folder appears only once it is whole. Returns what rounding the trained tensors lost."""
    folder = _new_folder(required(settings.output, "output"))
    source = Source.open(required(settings.model, "model"))
    check_tensors(Omni(source.config), source.stored)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as scratch:
        draft = Path(scratch, "export")  # the temporary folder itself is private to its owner
        draft.mkdir()
        if settings.format == "hf":
            rounding = write_checkpoint(source, draft, settings.dtype, int(settings.shard_gigabytes * 1e9))
        else:
            rounding = write_peft(source, draft, settings.dtype or "float32", settings.adapter_layout)
        draft.rename(folder)  # it fails if anything has appeared there since
    _report(rounding)
    _advise(source.conventions)
    log.info("Wrote %s.", folder)
    return rounding
