"""Takes each token through its chosen experts, which lie on several devices. No token is dropped.

A device sees its whole group's tokens, and sorts the choices that are its own by expert. They go through a buffer with
room for more than an even share. If the routing is so skewed that they overflow it, that device takes further rounds,
which need no communication.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from omni_jax.ops.costs import noting
from omni_jax.ops.device_groups import DeviceGroups
from omni_jax.ops.rounds import sum_over_rounds
from omni_jax.ops.tokenwise import tokenwise
from omni_jax.sharding import EVERY_AXIS, FIRST_AXIS, dividing

# A pytree of stacked weights, called with rows sorted by expert, their gates, and each expert's row count.
type Experts = Callable[[Float[Array, "rows width"], Float[Array, "rows 1"], Int[Array, " experts"]], Array]

HEADROOM = 1.5  # the buffer's rows over an even share
_ROW_MULTIPLE = 128  # so that no kernel has to pad the buffer


class Routed(NamedTuple):
    outputs: Float[Array, "rows time width"]
    rounds: Int[Array, ""]  # the most that any device took


class _Routing(NamedTuple):
    """A choice is one of a token's k experts. Those for this device come first, sorted by expert."""

    order: Int[Array, " sorted"]  # the choice at each place
    places: Int[Array, "tokens k"]  # each choice's place
    edges: Int[Array, " experts+1"]  # the place at which each expert's choices begin, and where the last one's end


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


def _route(chosen: Int[Array, "tokens k"], experts: int, capacity: int) -> _Routing:
    """Choice `experts` is no expert of this device."""
    choices = chosen.ravel()
    order = jnp.argsort(choices)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    edges = (choices[:, None] < jnp.arange(experts + 1)).sum(0)
    whole_rounds = jnp.pad(order, (0, -len(order) % capacity))
    return checkpoint_name(_Routing(whole_rounds, places.reshape(chosen.shape), edges), "routing")


def _round(
    capacity: int,
    index: Array | int,
    experts: Experts,
    x: Float[Array, "tokens width"],
    gates: Float[Array, "tokens k"],
    routing: _Routing,
) -> Float[Array, "tokens width"]:
    """Each token's gated sum over those of its choices that this round's buffer holds."""
    first = index * capacity
    edges = jnp.clip(routing.edges - first, 0, capacity)
    places = routing.places - first
    places = jnp.where((places >= 0) & (places < edges[-1]), places, capacity)
    choices = jax.lax.dynamic_slice_in_dim(routing.order, first, capacity)[:, None]
    tokens = choices // gates.shape[1]

    rows = _pull(x, tokens, places)
    row_gates = _pull(gates.reshape(-1, 1), choices, places.reshape(-1, 1))
    return _pull(experts(rows, row_gates, jnp.diff(edges)), places, tokens)


def routed_experts(
    experts: Experts,
    x: Float[Array, "rows time width"],
    chosen: Int[Array, "rows time k"],
    gates: Float[Array, "rows time k"],
) -> Routed:
    """The gated sum of each token's chosen experts. Padding chooses the expert after the last, and costs nothing."""
    weights = jax.tree.leaves(experts)
    axes, weight_values = dividing(len(weights[0]), EVERY_AXIS), sum(weight.size for weight in weights)

    def on_device(experts: Any, x: Array, chosen: Array, gates: Array) -> tuple[Array, Array]:
        groups = DeviceGroups.cheapest(axes, x.size, weight_values)
        experts = jax.tree.map(lambda shard: groups.weight_part(shard, x.dtype), experts)
        held, even_share = len(jax.tree.leaves(experts)[0]), chosen.size
        with_headroom = math.ceil(HEADROOM * even_share / _ROW_MULTIPLE) * _ROW_MULTIPLE
        capacity = min(with_headroom, groups.size * even_share)

        routing = _route(groups.index_in_part(groups.gather(chosen), held), held, capacity)
        rounds = jnp.maximum(1, -(-routing.edges[-1] // capacity))
        operands = experts, groups.gather(x), groups.gather(gates), routing
        with noting(expert_rows=even_share):
            if capacity == groups.size * even_share:  # it cannot overflow
                sums = _round(capacity, 0, *operands)
            else:
                sums = sum_over_rounds(partial(_round, capacity), rounds, *operands)
        return groups.sum_scatter(sums), jnp.full(len(x), rounds)

    outputs, rounds = tokenwise(on_device, experts, x, chosen, gates, layout=FIRST_AXIS)
    return Routed(outputs, rounds.max())
