"""A differentiable sum whose length depends on the data: static buffers, yet nothing is dropped.

There is nearly always one round. So the first stands outside the loop, where it fuses and is differentiated like any
other code, and the loop adds to its results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from omni_jax.ops.costs import noting

type Term = Callable[[Array | int, list[Array]], Array]


def _add_later_rounds[T](first: T, term: Callable[[Array], T], rounds: Array) -> T:
    with noting(turns=0):
        return jax.lax.fori_loop(1, rounds, lambda index, total: jax.tree.map(jnp.add, total, term(index)), first)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(term: Term, rounds: Array, operands: list[Array]) -> Array:
    return _add_later_rounds(term(0, operands), lambda index: term(index, operands), rounds)


def _linearised(term: Term, index: Array | int, operands: list[Array], moving: dict[int, Array]) -> tuple[Array, Any]:
    return jax.vjp(lambda moving: term(index, [moving.get(at, fixed) for at, fixed in enumerate(operands)]), moving)


def _sum_forward(term: Term, rounds: Any, primals: list[Any]) -> tuple[Array, Any]:
    operands = [primal.value for primal in primals]
    moving = {at: primal.value for at, primal in enumerate(primals) if primal.perturbed}  # frozen weights are not
    first, pull_back = _linearised(term, 0, operands, moving)
    total = _add_later_rounds(first, lambda index: term(index, operands), rounds.value)
    return total, (rounds.value, operands, moving, pull_back)


def _sum_backward(term: Term, saved: Any, d_total: Any) -> tuple[None, list[Array | None]]:
    rounds, operands, moving, pull_back = saved
    if isinstance(d_total, jax.custom_derivatives.SymbolicZero):
        return None, [None] * len(operands)

    def of_round(index: Array) -> tuple[dict[int, Array]]:
        _, pull_back = _linearised(term, index, operands, moving)
        return pull_back(d_total)

    (gradients,) = _add_later_rounds(pull_back(d_total), of_round, rounds)
    return None, [gradients.get(at) for at in range(len(operands))]


_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)


def sum_over_rounds(term: Callable[..., Array], rounds: Int[Array, ""], *operands: Any) -> Array:
    """`term(0, *operands)`, plus the terms from 1 up to `rounds`. `term` must not close over traced values.

    The backward pass runs each later round again, so memory is that of one round.
    """
    leaves, structure = jax.tree.flatten(operands)
    return _sum(lambda index, leaves: term(index, *jax.tree.unflatten(structure, leaves)), rounds, leaves)
