"""Log-probabilities of chosen tokens, without an array of tokens x vocabulary.

A group of devices shares its tokens, and each member scores them against its part of the vocabulary. So the work is
even wherever the supervised tokens lie, and a member holds only its own part of the head's gradient.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops.costs import noting
from omni_jax.ops.device_groups import DeviceGroups
from omni_jax.ops.linear import linear
from omni_jax.ops.tokenwise import tokenwise
from omni_jax.sharding import EVERY_AXIS, FIRST_AXIS, dividing

type Head = Float[Array, "vocabulary width"]
type Hidden = Float[Array, "tokens width"]
type Scores = Float[Array, "tokens 2"]  # the target's log-probability, and 1 if another token is likelier


class Predictions(NamedTuple):
    logprobs: Float[Array, "rows time"]  # 0 outside the mask
    wrong: Bool[Array, "rows time"]  # in the mask, and not the likeliest token


class _Softmax(NamedTuple):
    logprob: Float[Array, " chunk"]  # of the target
    wrong: Bool[Array, " chunk"]
    others: Float[Array, "chunk vocabulary"]  # times `scale`, the probabilities in this member's part; 0 at the target
    scale: Float[Array, " chunk"]


class _Results(NamedTuple):
    scores: Scores
    d_head: Head | None
    d_hidden: Hidden | None


@dataclass(frozen=True)
class _Scorer:
    groups: DeviceGroups
    chunk_size: int
    temperature: float

    def _softmax(self, logits: Float[Array, "chunk vocabulary"], targets: Int[Array, " chunk"]) -> _Softmax:
        own_peak = logits.max(-1)
        is_target = jnp.arange(logits.shape[1]) == targets[:, None]
        others = jnp.where(is_target, 0, jnp.exp(logits - own_peak[:, None]))
        own_target = jnp.take_along_axis(logits, targets[:, None], 1, mode="fill", fill_value=-jnp.inf)[:, 0]

        statistics = jnp.stack([own_peak, others.sum(-1), own_target])
        peaks, sums, target = self.groups.gather(statistics[None]).swapaxes(0, 1)
        peak, target = peaks.max(0), target.max(0)
        total = (sums * jnp.exp(peaks - peak)).sum(0) + jnp.exp(target - peak)
        return _Softmax(target - peak - jnp.log(total), target < peak, others, jnp.exp(own_peak - peak) / total)

    def __call__(
        self,
        head: Head,
        hidden: Hidden,
        targets: Int[Array, " tokens"],
        mask: Bool[Array, " tokens"],
        d_logprobs: Float[Array, " tokens"] | None = None,
        head_trains: bool = False,
    ) -> _Results:
        """One pass over the tokens in `mask`. Given `d_logprobs`, it also makes gradients."""
        groups = self.groups
        hidden, targets, mask, d_logprobs = jax.tree.map(groups.gather, (hidden, targets, mask, d_logprobs))
        targets = groups.index_in_part(targets, len(head))
        size = min(self.chunk_size, len(mask))
        most = -(-len(mask) // size)
        chunks = jnp.flatnonzero(mask, size=most * size, fill_value=len(mask)).reshape(most, size)

        def add_chunk(index: Array | int, results: _Results) -> _Results:
            scores, d_head, d_hidden = results
            tokens = chunks[index]
            rows, wanted = (values.at[tokens].get(mode="fill", fill_value=0) for values in (hidden, targets))
            softmax = self._softmax(linear(rows, head, jnp.float32) / self.temperature, wanted)
            scores = scores.at[tokens].set(jnp.stack([softmax.logprob, softmax.wrong], -1), mode="drop")
            if d_logprobs is None or d_hidden is None:
                return _Results(scores, None, None)

            # A logit's gradient is 1 - p for the target and -p for the others. Scaling the rows in place of `others`
            # spares a pass over the logits.
            factor = d_logprobs.at[tokens].get(mode="fill", fill_value=0) / self.temperature
            d_target, d_others = -(factor * jnp.expm1(softmax.logprob))[:, None], -(factor * softmax.scale)[:, None]
            others = softmax.others.astype(head.dtype)
            d_rows = d_others * jnp.matmul(others, head, preferred_element_type=jnp.float32)
            d_rows += d_target * head.at[wanted].get(mode="fill", fill_value=0)
            if d_head is not None:
                d_head += jnp.matmul(others.T, (d_others * rows).astype(head.dtype), preferred_element_type=jnp.float32)
                d_head = d_head.at[wanted].add(d_target * rows, mode="drop")
            return _Results(scores, d_head, d_hidden.at[tokens].set(d_rows.astype(hidden.dtype), mode="drop"))

        results = _Results(
            scores=jnp.zeros((len(mask), 2)),
            d_head=jnp.zeros(head.shape) if head_trains else None,
            d_hidden=None if d_logprobs is None else jnp.zeros_like(hidden),
        )
        # All devices take the same turns, since each turn has a collective.
        turns = 1 if most == 1 else jax.lax.pmax(-(-mask.sum() // size), EVERY_AXIS if groups.size > 1 else ())
        with noting(turns=most):
            scores, d_head, d_hidden = jax.lax.fori_loop(0, turns, add_chunk, results)
        return _Results(groups.own(scores), d_head, jax.tree.map(groups.sum_scatter, d_hidden))


def _scores(scorer: _Scorer, head: Head, hidden: Hidden, targets: Array, mask: Array) -> Scores:
    return scorer(head, hidden, targets, mask).scores


def _keep_inputs(scorer: _Scorer, *primals: Any) -> tuple[Scores, Any]:
    inputs = [primal.value for primal in primals]
    return _scores(scorer, *inputs), (inputs, () if primals[0].perturbed else None)


def _score_again(scorer: _Scorer, saved: Any, d_scores: Scores) -> tuple[Head | None, Hidden | None, None, None]:
    (head, hidden, targets, mask), unless_frozen = saved
    _, d_head, d_hidden = scorer(head, hidden, targets, mask, d_scores[:, 0], head_trains=unless_frozen is not None)
    return None if d_head is None else d_head.astype(head.dtype), d_hidden, None, None


def _keep_gradients(scorer: _Scorer, *primals: Any) -> tuple[Scores, Any]:
    head, hidden, targets, mask = (primal.value for primal in primals)
    scores, *gradients = scorer(head, hidden, targets, mask, jnp.ones(len(mask)), head_trains=primals[0].perturbed)
    return scores, jax.tree.map(lambda gradient: gradient.astype(head.dtype), gradients)


def _scale_gradients(scorer: _Scorer, gradients: Any, d_scores: Scores) -> tuple[Any, ...]:
    d_sum = d_scores[0, 0]  # the same for every token
    return *jax.tree.map(lambda gradient: (d_sum * gradient).astype(gradient.dtype), gradients), None, None


_any_use = jax.custom_vjp(_scores, nondiff_argnums=(0,))
_any_use.defvjp(_keep_inputs, _score_again, symbolic_zeros=True)
_only_summed = jax.custom_vjp(_scores, nondiff_argnums=(0,))
_only_summed.defvjp(_keep_gradients, _scale_gradients, symbolic_zeros=True)


def target_logprobs(
    head: Head,
    hidden: Float[Array, "rows time width"],
    targets: Int[Array, "rows time"],
    mask: Bool[Array, "rows time"],
    *,
    chunk_size: int,
    temperature: float = 1.0,
    summed: bool = False,
) -> Predictions:
    """Only the tokens in `mask` reach the head, `chunk_size` at a time.

    With `summed`, `logprobs` is only their sum. Its gradient is known up to a factor, so the same pass makes it, where
    any other use needs the logits a second time.
    """
    axes, weight_values = dividing(len(head), EVERY_AXIS), head.size
    score = _only_summed if summed else _any_use

    def on_device(shard: Head, hidden: Hidden, targets: Array, mask: Array) -> Predictions:
        groups = DeviceGroups.cheapest(axes, hidden.size, weight_values)
        part = groups.weight_part(shard, hidden.dtype)
        scores = score(_Scorer(groups, chunk_size, temperature), part, hidden, targets, mask)
        return Predictions(scores[:, 0], scores[:, 1] > 0)

    logprobs, wrong = tokenwise(on_device, head.astype(hidden.dtype), hidden, targets, mask, layout=FIRST_AXIS)
    return Predictions(logprobs.sum() if summed else logprobs, wrong)
