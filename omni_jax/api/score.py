"""The log-probability of every token of every chat."""

from collections.abc import Iterator
from dataclasses import dataclass

from omni_jax.api.datasets import DataSettings, read_dataset
from omni_jax.api.session import ModelSettings, open_session
from omni_jax.config import Json
from omni_jax.data.loader import Loader
from omni_jax.errors import UserError
from omni_jax.train.scoring import score_examples


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(DataSettings, ModelSettings):
    output: str | None = None
    """A JSONL file. By default standard output."""


def score(settings: ScoreSettings) -> Iterator[Json]:
    """Score chats, in input order: id, token_ids, logprobs and loss_mask."""
    with open_session(settings) as session:
        planner = settings.planner(read_dataset(settings, session.processor, need_targets=False))
        model = session.source.load(session.execution)
    with Loader(planner, session.config, session.mesh) as loader:
        for step in loader:
            if step.broken:
                raise UserError("\n".join(step.broken))
            with session.active():
                results = list(score_examples(model, step, every_token=True))
            for scored in results:
                yield {
                    "id": scored.example.id,
                    "token_ids": scored.example.token_ids.tolist(),
                    "logprobs": [None, *scored.logprobs[1:].tolist()],
                    "loss_mask": scored.example.loss_mask.astype(int).tolist(),
                }
