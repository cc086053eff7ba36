"""Each expert's low-rank update, through the same grouped matmul as its weight.

A rank of 16 is narrower than an accelerator's tile. So neighbouring experts' factors lie side by side as one group of a
tile's width, and each row keeps only its own expert's columns of the first product.
"""

import jax.numpy as jnp
from einops import rearrange
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from omni_jax.ops.grouped_matmul import grouped_matmul, supports


def grouped_low_rank(
    rows: Float[Array, "rows inputs"],
    a: Float[Array, "experts rank inputs"],
    b: Float[Array, "experts outputs rank"],
    sizes: Int[Array, " experts"],
    scale: float,
    kernel: str,
) -> Float[Array, "rows outputs"]:
    """`scale * row @ a.T @ b.T` for rows sorted by expert. Rows past the last expert's hold anything."""
    (experts, rank, inputs), outputs = a.shape, b.shape[1]
    width = served_width(rank, inputs, outputs, rows.dtype, kernel)
    together = max(count for count in range(1, width // rank + 1) if experts % count == 0)
    unused = (0, width - together * rank)
    a = jnp.pad(rearrange(a, "(g e) r i -> g (e r) i", e=together), ((0, 0), unused, (0, 0)))
    b = jnp.pad(rearrange(b, "(g e) o r -> g o (e r)", e=together), ((0, 0), (0, 0), unused))
    b = checkpoint_name(b, "small")  # or the backward pass would transpose it again
    group_sizes = sizes.reshape(-1, together).sum(1)

    expert = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(1, keepdims=True)
    is_own = (jnp.arange(width) // rank == expert % together) & (expert < experts)
    inner = jnp.where(is_own, grouped_matmul(rows, a, group_sizes, kernel), 0)
    return grouped_matmul(inner * scale, b, group_sizes, kernel)


def served_width(rank: int, inputs: int, outputs: int, dtype: jnp.dtype, kernel: str) -> int:
    """The narrowest inner width from `rank` up that `kernel` takes."""
    widths = range(rank, rank + max(inputs, outputs))  # it serves the weight itself, so one of these will do
    return next(w for w in widths if supports(kernel, inputs, w, dtype) and supports(kernel, w, outputs, dtype))
