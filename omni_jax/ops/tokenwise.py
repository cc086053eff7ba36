"""Run a function on the tokens that each device holds."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from omni_jax.sharding import AXES, REPLICATED, TOKENS, Layout, axis_size, dividing, shard, spec


def tokenwise[T](function: Callable[..., T], weights: Any, *tokens: jax.Array, layout: Layout = REPLICATED) -> T:
    """Call `function(weights, *tokens)` with [rows, time, ...] arrays flattened to each device's [tokens, ...].

    Flattening here is free; on global arrays it would cost an all-to-all. `layout` is that of the weights.
    """

    def on_device(weights: Any, *tokens: jax.Array) -> T:
        results = function(weights, *(array.reshape(-1, *array.shape[2:]) for array in tokens))
        return jax.tree.map(lambda array: array.reshape(*tokens[0].shape[:2], *array.shape[1:]), results)

    def placed(weight: jax.Array) -> jax.Array:
        # A gradient is summed over every axis that its spec leaves out, and on the CPU that copies even along an axis
        # of one device. So those are named too.
        idle = tuple(axis for axis in AXES if axis_size((axis,)) == 1)
        first = dividing(len(weight), layout[0]) if layout else ()
        return jax.reshard(shard(weight, layout), PartitionSpec(first + idle or None))

    return jax.shard_map(on_device, out_specs=spec(tokens[0].shape[:2], TOKENS), check_vma=False)(
        jax.tree.map(placed, weights), *(shard(array, TOKENS) for array in tokens)
    )
