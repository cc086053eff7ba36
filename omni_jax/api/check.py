"""What a run would see of its data. No weights are read and no devices are used."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from omni_jax.api.datasets import InputSettings
from omni_jax.api.rl import RlSettings
from omni_jax.api.session import SourceSettings
from omni_jax.api.train import TrainSettings
from omni_jax.config import Json
from omni_jax.data.preview import preview_page
from omni_jax.data.survey import Survey, survey
from omni_jax.errors import require_positive
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.processor import Processor
from omni_jax.paths import absolute_path
from omni_jax.rl.rewards import own_reward_failures

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _CheckFlags:
    output: str | None = None
    """An .html file of examples as the model sees them; or a folder, such as the run's, for check.html."""
    examples: int = 24
    """How many the page shows."""


@dataclass(frozen=True, kw_only=True)
class CheckSettings(_CheckFlags, TrainSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class RlCheckSettings(_CheckFlags, RlSettings):
    """For a job with a reward, whose rows are prompts."""


def _processor(settings: SourceSettings, for_prompts: bool) -> Processor:
    return settings.processor(settings.source(weights=False), for_prompts=for_prompts)


def check(settings: CheckSettings | RlCheckSettings) -> Survey:
    """Read every row and decode its media, those of `eval_data` too. Print the result, or read its `bad_rows`."""
    require_positive(settings, "examples")
    settings = replace(settings, skip_bad_rows=True)
    for_prompts = isinstance(settings, RlSettings)
    processor = _processor(settings, for_prompts)
    dataset = settings.dataset(processor)
    found = survey(settings.planner(dataset, settings.seed), processor, generation_prompt=for_prompts)
    rewards = settings.reward_names if isinstance(settings, RlSettings) else ()
    found.bad_rows += own_reward_failures(rewards, dataset)
    if settings.eval_data:
        held_out = settings.planner(settings.dataset(processor, settings.eval_data))
        more = survey(held_out, processor, generation_prompt=for_prompts)
        found.bad_rows += more.bad_rows + own_reward_failures(rewards, held_out.dataset)
        found.unused += [name for name in more.unused if name not in found.unused]
    if settings.output:
        page = absolute_path(settings.output)
        page = page if page.suffix.lower() in (".html", ".htm") else page / "check.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_bytes(preview_page(dataset, processor, found, settings.examples).encode(errors="replace"))
        log.info("Wrote %s.", page)
    return found


_kept_processor = functools.lru_cache(maxsize=4)(_processor)


def count_tokens(model: str | Path | SourceSettings, row: Json, *, seq_len: int | None = None) -> int:
    """The tokens of a row in any layout, from its text and its media's headers. Paths start in the current folder.

    A row that ends with a reply counts as `score` sees it, and any other as `generate` does.
    """
    settings = model if isinstance(model, SourceSettings) else SourceSettings(model=str(model))
    chat = Chat.from_json(row, Path.cwd())
    processor = _kept_processor(settings, not chat.is_answered)
    limits = InputSettings(seq_len=seq_len).limits(processor.config, for_prompts=not chat.is_answered)
    return len(processor.prepare(chat, limits, generation_prompt=not chat.is_answered))
