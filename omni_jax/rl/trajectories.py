"""From token ids, a media layout and per-token values to a Batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from omni_jax.batch import Batch, Bucket
from omni_jax.config import OmniConfig
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import collate
from omni_jax.errors import UserError
from omni_jax.inputs.example import Example


@dataclass(frozen=True)
class Trajectory:
    """Entry i of each value belongs to token i, as in the loss mask. A single number stands for every token."""

    example: Example
    values: Mapping[str, ArrayLike] = field(default_factory=dict)

    @classmethod
    def of_reply(cls, prompt: Example, reply: Sequence[int], **values: ArrayLike) -> Self:
        """The prompt with its recorded media, then the very ids that were sampled. `values` cover the reply alone."""
        token_ids = np.concatenate([prompt.token_ids, np.asarray(reply, np.int32)])
        example = replace(prompt, token_ids=token_ids, loss_mask=np.arange(len(token_ids)) >= len(prompt))
        padded = {
            name: np.pad(_per_token(prompt, name, value, len(reply)), (len(prompt), 0))
            for name, value in values.items()
        }
        return cls(example, padded)


def _per_token(example: Example, name: str, value: ArrayLike, tokens: int) -> np.ndarray:
    array = np.asarray(value, np.float32)
    if array.shape not in ((), (tokens,)):
        raise UserError(f"Example {example.id!r} has {name} of shape {array.shape} for {tokens} tokens.")
    return np.broadcast_to(array, (tokens,))


def make_batch(rows: Sequence[Sequence[Trajectory]], config: OmniConfig, bucket: Bucket | None = None) -> Batch:
    """A global batch on the host, with each row's trajectories packed from position 0. Values shift as targets do."""
    examples = [[trajectory.example for trajectory in row] for row in rows]
    batch = collate(examples, bucket or bucket_for(examples), config)
    names = {name for row in rows for trajectory in row for name in trajectory.values}
    values = {name: np.zeros(batch.token_ids.shape, np.float32) for name in sorted(names)}
    for number, row in enumerate(rows):
        start = 0
        for trajectory in row:
            example, end = trajectory.example, start + len(trajectory.example)
            if missing := names - set(trajectory.values):
                raise UserError(f"Example {example.id!r} lacks {', '.join(sorted(missing))}, which others have.")
            for name, value in trajectory.values.items():
                values[name][number, start : end - 1] = _per_token(example, name, value, len(example))[1:]
            start = end
    return replace(batch, values=values)  # type: ignore[arg-type]
