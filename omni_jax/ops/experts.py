"""Moves tokens to the devices that hold their experts, and back. No token is dropped and no expert moves.

Each round, a device sends every other at most `capacity` rows. Even routing takes one round; skewed routing takes more
rounds in the same memory.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omni_jax.ops.rounds import sum_over_rounds
from omni_jax.ops.tokenwise import tokenwise
from omni_jax.sharding import EVERY_AXIS, EXPERTS, Axes, axis_size, dividing

# A pytree of stacked weights, called with rows sorted by expert, their gates, and each expert's row count.
type Experts = Callable[[Float[Array, "rows width"], Float[Array, "rows 1"], Int[Array, " experts"]], Array]

_HEADROOM = 1.5  # a round's capacity over an even share


@jax.custom_vjp
def _pull(
    rows: Float[Array, "n width"], sources: Int[Array, "m a"], uses: Int[Array, "n b"]
) -> Float[Array, "m width"]:
    """Result i sums `rows[sources[i]]`; an index past the end gives 0. `uses` is the inverse map, which makes the
    gradient a gather too, where autodiff would scatter."""
    return rows.at[sources].get(mode="fill", fill_value=0).sum(1)


_pull.defvjp(
    lambda rows, sources, uses: (_pull(rows, sources, uses), (sources, uses)),
    lambda maps, d_rows: (_pull(d_rows, maps[1], maps[0]), None, None),
)


def _sort(keys: Int[Array, " n"]) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """The order that sorts `keys`, and each key's place in it."""
    order = jnp.argsort(keys)
    return order, jnp.zeros_like(order).at[order].set(jnp.arange(len(keys)), unique_indices=True)


def _counts(keys: Int[Array, " n"], kinds: int) -> Int[Array, " kinds"]:
    return (keys[:, None] == jnp.arange(kinds)).sum(0)


def _apply(experts: Experts, rows: Array, gates: Array, chosen: Int[Array, "n k"], count: int) -> Array:
    """Each row's gated sum over its `chosen` experts, all on this device. Choice `count` is no expert."""
    order, places = _sort(chosen.ravel())
    places = jnp.where(chosen < count, places.reshape(chosen.shape), chosen.size)
    owners = order[:, None] // chosen.shape[1]
    gates = _pull(gates.reshape(-1, 1), order[:, None], places.reshape(-1, 1))
    return _pull(experts(_pull(rows, owners, places), gates, _counts(chosen.ravel(), count)), places, owners)


def _exchange_round(
    axes: Axes, capacity: int, local_count: int, index: Array, experts: Experts, x: Array, gates: Array, route: Any
) -> Array:
    chosen, order, ranks, sizes = route
    devices = len(sizes)
    rank = index * capacity + jnp.arange(capacity)
    choices = order.at[(jnp.cumsum(sizes) - sizes)[:, None] + rank].get(mode="clip")
    choices = jnp.where(rank < sizes[:, None], choices, chosen.size).reshape(-1, 1)  # what fills each slot
    in_round = (ranks // capacity == index) & (chosen < devices * local_count)
    slots = jnp.where(in_round, chosen // local_count * capacity + ranks % capacity, devices * capacity)
    owners = choices // chosen.shape[1]

    exchange = partial(jax.lax.all_to_all, axis_name=axes, split_axis=0, concat_axis=0, tiled=True)
    results = _apply(
        experts,
        exchange(_pull(x, owners, slots)),
        exchange(_pull(gates.reshape(-1, 1), choices, slots.reshape(-1, 1))),
        exchange((chosen.ravel() % local_count).at[choices].get(mode="fill", fill_value=local_count)),
        local_count,
    )
    return _pull(exchange(results), slots, owners)


def routed_experts(
    experts: Experts,
    x: Float[Array, "rows time width"],
    chosen: Int[Array, "rows time k"],
    gates: Float[Array, "rows time k"],
) -> Float[Array, "rows time width"]:
    """The gated sum of each token's chosen experts. Padding chooses the expert after the last, and costs nothing."""
    count = len(jax.tree.leaves(experts)[0])
    axes = dividing(count, EVERY_AXIS)
    devices = axis_size(axes)
    local_count = count // devices

    def on_device(experts: Experts, x: Array, chosen: Array, gates: Array) -> Array:
        if devices == 1:
            return _apply(experts, x, gates, chosen, count)
        destinations = chosen // local_count
        order, places = _sort(destinations.ravel())
        sizes = _counts(destinations.ravel(), devices)
        ranks = places.reshape(chosen.shape) - (jnp.cumsum(sizes) - sizes).at[destinations].get(mode="clip")
        capacity = math.ceil(_HEADROOM * chosen.size / devices / 8) * 8
        rounds = jax.lax.pmax(-(-sizes.max() // capacity), EVERY_AXIS)
        term = partial(_exchange_round, axes, capacity, local_count)
        return sum_over_rounds(term, rounds, experts, x, gates, (chosen, order, ranks, sizes))

    return tokenwise(on_device, experts, x, chosen, gates, layout=EXPERTS)
