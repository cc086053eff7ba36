"""A differentiable loop whose length depends on the data: static buffers, yet no wasted work and nothing dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def _accumulate(term: Callable[[Array], Any], rounds: Array) -> Any:
    shapes = jax.eval_shape(term, rounds)
    total = jax.tree.map(lambda shape: jnp.zeros(shape.shape, jnp.float32), shapes)
    total = jax.lax.fori_loop(0, rounds, lambda index, total: jax.tree.map(jnp.add, total, term(index)), total)
    return jax.tree.map(lambda total, shape: total.astype(shape.dtype), total, shapes)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(term: Callable[[Array, list[Array]], Any], rounds: Array, leaves: list[Array]) -> Any:
    return _accumulate(lambda index: term(index, leaves), rounds)


def _sum_forward(term: Callable[[Array, list[Array]], Any], rounds: Any, leaves: list[Any]) -> tuple[Any, Any]:
    values = [leaf.value for leaf in leaves]
    moving = {place: leaf.value for place, leaf in enumerate(leaves) if leaf.perturbed}  # frozen weights are not
    return _sum(term, rounds.value, values), (rounds.value, values, moving)


def _sum_backward(term: Callable[[Array, list[Array]], Any], saved: Any, cotangent: Any) -> tuple[None, list[Any]]:
    rounds, values, moving = saved
    cotangent = jax.tree.map(
        lambda leaf: (
            jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.custom_derivatives.SymbolicZero) else leaf
        ),
        cotangent,
    )

    def gradients(index: Array) -> dict[int, Array]:
        def of_moving(moving: dict[int, Array]) -> Any:
            return term(index, [moving.get(place, value) for place, value in enumerate(values)])

        return jax.vjp(of_moving, moving)[1](cotangent)[0]

    total = _accumulate(gradients, rounds)
    return None, [total.get(place) for place in range(len(values))]


_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)


def sum_over_rounds[T](term: Callable[..., T], rounds: Int[Array, ""] | int, *operands: Any) -> T:
    """The sum of `term(index, *operands)` for index < rounds. `term` must not close over traced values.

    The backward pass runs each round again, so memory is that of one round.
    """
    if isinstance(rounds, int) and rounds == 1:
        return term(0, *operands)
    leaves, structure = jax.tree.flatten(operands)
    return _sum(lambda index, leaves: term(index, *jax.tree.unflatten(structure, leaves)), jnp.asarray(rounds), leaves)
