"""Tells XLA's scheduler when a gradient is due.

Nothing needs a weight's gradient before the update. Left free, XLA puts it off and holds its activations until then.
"""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def gradients_together[T](values: T) -> T:
    """`values` as they are. In the backward pass, none of their gradients is used until all are done."""
    return values


def _tangents_together(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(tangents[0])
    # A barrier on the values themselves would give frozen weights gradients too.
    moving = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    moving = jax.lax.optimization_barrier(moving)
    return primals[0], jax.tree.unflatten(structure, [moving.get(at, leaf) for at, leaf in enumerate(leaves)])


gradients_together.defjvp(_tangents_together, symbolic_zeros=True)
