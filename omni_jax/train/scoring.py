"""Scores and evaluation, on the batches and layers that training uses."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Bool, Float

from omni_jax.config import OmniConfig
from omni_jax.data.loader import LoadedStep, Loader
from omni_jax.data.plans import Planner
from omni_jax.errors import UserError
from omni_jax.inputs.example import Example
from omni_jax.model.omni import Omni
from omni_jax.train.step import score_step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    example: Example
    logprobs: Float[np.ndarray, " time"]  # entry i is log p(token i | those before); 0 where not scored
    wrong: Bool[np.ndarray, " time"]


def score_examples(model: Omni, step: LoadedStep, *, every_token: bool) -> Iterator[Scored]:
    """Row by row, broken examples aside. Without `every_token`, only supervised tokens reach the head."""
    batch = replace(step.batch, loss_mask=step.batch.segment_ids > 0) if every_token else step.batch
    forward = jax.device_get(score_step(model, batch))
    for row, examples in enumerate(step.examples):
        start = 0
        for place, example in enumerate(examples):
            own = (row, slice(start, start + len(example) - 1))
            arranged = replace(example, token_ids=np.insert(forward.targets[own], 0, example.token_ids[0]))
            if (row, place) not in step.broken_seats:
                yield Scored(arranged, np.insert(forward.logprobs[own], 0, 0), np.insert(forward.wrong[own], 0, False))
            start += len(example)


def held_out_steps(planner: Planner, config: OmniConfig) -> Generator[LoadedStep]:
    """One pass, which names the examples that cannot be decoded. There must be another."""
    usable = 0
    with Loader(planner, config, jax.sharding.get_mesh()) as loader:
        for step in loader:
            for message in step.broken:
                log.warning("Left out of the evaluation: %s", message)
            usable += step.real_tokens
            yield step
    if not usable:
        raise UserError(f"No row of {planner.dataset.path} could be evaluated.")


def evaluate(model: Omni, planner: Planner) -> dict[str, float]:
    """The loss a supervised token, and the share of replies in which every token is the likeliest."""
    loss = tokens = replies = wrong_replies = 0.0
    with closing(held_out_steps(planner, model.config)) as steps:
        for step in steps:
            for scored in score_examples(model, step, every_token=False):
                mask = scored.example.loss_mask
                reply_numbers = np.cumsum(mask & ~np.insert(mask[:-1], 0, False))
                loss -= float(scored.logprobs.sum())
                tokens += int(mask.sum())
                replies += int(reply_numbers[-1])
                wrong_replies += len(np.unique(reply_numbers[scored.wrong]))
    return {"eval_loss": loss / tokens, "eval_accuracy": 1 - wrong_replies / replies}
