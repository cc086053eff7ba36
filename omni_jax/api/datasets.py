"""The settings that turn a data file into rows, shared by every command that reads one."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from omni_jax.api.session import USUAL_ROW, required
from omni_jax.batch import LANE_FRAMES, PATCHES_PER_TOKEN
from omni_jax.config import OmniConfig
from omni_jax.data.dataset import Dataset, open_dataset
from omni_jax.data.files import local_path
from omni_jax.data.plans import Planner
from omni_jax.data.survey import describe_unused
from omni_jax.errors import require_positive
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor

log = logging.getLogger(__name__)

_CLIP_SECONDS = 30  # what a lane holds


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    data: str | None = None
    """Chats: a file, a folder, a glob or a Hub dataset; several, as a.jsonl@3,b.parquet@1; or a mixture's YAML file."""
    media_dir: str | None = None
    """Where relative media paths start. By default the folder of the file that names them."""
    fetch_urls: bool = False
    """Download the media that rows give as http or https addresses."""
    seq_len: int | None = None
    """The most tokens in an example, by default the model's context. A longer one has its images shrunk, then its video
    thinned."""
    skip_bad_rows: bool = False
    """Drop and list bad rows, instead of stopping."""
    ignore_fields: tuple[str, ...] = ()
    """Read rows as if they lacked these columns, or keys such as messages.timestamp. Rewards still get them."""

    def __post_init__(self) -> None:
        require_positive(self, "seq_len")

    def limits(self, config: OmniConfig, *, for_prompts: bool = False) -> Limits:
        """A prompt must leave room for a token."""
        context = config.language.max_positions - for_prompts
        return Limits(min(self.seq_len or context, context) if for_prompts else self.seq_len or context)


@dataclass(frozen=True, kw_only=True)
class DataSettings(InputSettings):
    max_image_tokens: int | None = None
    """The most image and video tokens in a row, before pruning, to bound the vision tower's memory."""
    max_audio_seconds: int | None = None
    """The most audio in a row, to bound the audio tower's memory."""
    batch_size: int = 8
    """Rows a step, over all devices."""
    packing: bool = True
    """Fill each row with several examples. Off, a row holds one."""
    max_buckets: int = 8
    """The most shapes to compile."""

    def __post_init__(self) -> None:
        require_positive(self, "seq_len", "batch_size", "max_buckets", "max_image_tokens", "max_audio_seconds")

    def limits(self, config: OmniConfig, *, for_prompts: bool = False) -> Limits:
        images, seconds = self.max_image_tokens, self.max_audio_seconds
        return Limits(
            super().limits(config, for_prompts=for_prompts).tokens,
            patches=images and images * PATCHES_PER_TOKEN,
            audio_frames=seconds and math.ceil(seconds / _CLIP_SECONDS) * LANE_FRAMES,
        )

    def planner(self, dataset: Dataset, seed: int | None = None) -> Planner:
        """Without a seed, one pass in order."""
        limits = self.limits(dataset.config)
        if self.seq_len is None:  # the model's whole context would make needlessly large rows
            limits = Limits(max(USUAL_ROW, int(dataset.footprints[:, 0].max())), limits.patches, limits.audio_frames)
        return Planner(
            dataset, rows=self.batch_size, limits=limits, packing=self.packing, seed=seed, max_buckets=self.max_buckets
        )


def read_dataset(
    settings: InputSettings,
    processor: Processor,
    data: str | None = None,
    *,
    need_targets: bool = True,
    generation_prompt: bool = False,
) -> Dataset:
    """`data`, which is for evaluation, or else `settings.data`."""
    dataset = open_dataset(
        data or required(settings.data, "data"),
        processor,
        settings.limits(processor.config, for_prompts=generation_prompt),
        skip_bad_rows=settings.skip_bad_rows,
        need_targets=need_targets,
        generation_prompt=generation_prompt,
        media_dir=local_path(settings.media_dir, Path.cwd()) if settings.media_dir else None,
        fetch_urls=settings.fetch_urls,
        usual_split="validation" if data else "train",
        ignore_fields=[name for listed in settings.ignore_fields for name in listed.split(",")],
    )
    if dataset.unused:
        log.warning("%s: %s.", dataset.path, describe_unused(dataset.unused))
    for message in dataset.skipped:
        log.warning("Skipped %s", message)
    return dataset
