"""Mamba's depthwise causal convolution, over packed documents and context shards."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops.segments import document_numbers
from omni_jax.sharding import SCAN, Axes, axis_size, dividing


def causal_convolution(
    x: Float[Array, "rows time channels"],
    weight: Float[Array, "channels taps"],
    bias: Float[Array, " channels"] | None,
    segment_ids: Int[Array, "rows time"],
    history: Float[Array, "rows reach channels"] | None = None,
) -> tuple[Float[Array, "rows time channels"], Float[Array, "rows reach channels"]]:
    """y_t = bias + sum_k weight_k x_(t - reach + k), where reach = taps - 1.

    A tap that falls on padding or on another document reads zero. `history` holds the inputs just before the row's
    first real token; the one returned holds those up to its last.
    """
    reach = weight.shape[1] - 1
    rows, time, channels = (dividing(size, axes) for size, axes in zip(x.shape, SCAN, strict=True))
    if x.shape[1] < reach * axis_size(time):  # a halo comes from one neighbour
        time = ()
    by_row, by_time, by_channel = rows or None, time or None, channels or None
    tokens, edge = P(by_row, by_time, by_channel), P(by_row, None, by_channel)
    inputs = x, weight, bias, document_numbers(segment_ids), history
    specs = tokens, P(by_channel), None if bias is None else P(by_channel), P(by_row), None if history is None else edge
    convolve = jax.shard_map(partial(_convolve_shard, time_axes=time), out_specs=(tokens, edge), check_vma=False)
    return convolve(*jax.reshard(inputs, specs))


def _convolve_shard(
    x: Float[Array, "rows time channels"],
    weight: Float[Array, "channels taps"],
    bias: Float[Array, " channels"] | None,
    documents: Int[Array, "rows whole_time"],
    history: Float[Array, "rows reach channels"] | None,
    time_axes: Axes,
) -> tuple[Float[Array, "rows time channels"], Float[Array, "rows reach channels"]]:
    time, reach = x.shape[1], weight.shape[1] - 1
    offset = jax.lax.axis_index(time_axes) * time if time_axes else 0
    real = documents != 0

    # The window is this shard with the `reach` slots before it. Slots count from `reach` before the row's start.
    window = jnp.concatenate([_halo(x[:, time - reach :], reach, time_axes), x], axis=1)
    slots = offset + jnp.arange(reach + time)
    owners = jax.lax.dynamic_slice_in_dim(jnp.pad(documents, ((0, 0), (reach, 0))), offset, reach + time, axis=1)
    readers = owners[:, reach:]
    if history is not None:
        place = slots - jnp.argmax(real, axis=1, keepdims=True)
        for k in range(reach):
            window = jnp.where((place == k)[..., None], history[:, k, None].astype(x.dtype), window)
        owners = jnp.where((place >= 0) & (place < reach), 1, owners)

    visible = jnp.stack([(owners[:, k : k + time] == readers) & (readers != 0) for k in range(reach + 1)])
    taps = jax.lax.optimization_barrier(weight.T.astype(jnp.float32))  # so that each tap's weights lie together
    y = _apply_taps(window, taps, jnp.zeros(len(weight)) if bias is None else bias.astype(jnp.float32), visible)

    # The shard that holds the last real token has all of the new history in its window. An empty row's is the first.
    end = jnp.max(real * jnp.arange(1, real.shape[1] + 1), axis=1, keepdims=True)
    holds_end = jnp.maximum(end - 1, 0) // time == offset // time
    tail = jnp.clip(end - offset, 0, time) + jnp.arange(reach)
    last_document = jnp.maximum(documents.max(axis=1, keepdims=True), 1)
    kept = holds_end & (jnp.take_along_axis(owners, tail, axis=1) == last_document)
    new_history = jnp.where(kept[..., None], jnp.take_along_axis(window, tail[..., None], axis=1), 0)
    return y, jax.lax.psum(new_history, time_axes)


def _seen(values: Float[Array, "rows time channels"], visible: Bool[Array, "rows time"]) -> Array:
    return jnp.where(visible[..., None], values, 0).astype(jnp.float32)


@jax.custom_vjp
def _apply_taps(
    window: Float[Array, "rows reach+time channels"],
    taps: Float[Array, "taps channels"],
    bias: Float[Array, " channels"],
    visible: Bool[Array, "taps rows time"],
) -> Float[Array, "rows time channels"]:
    """Autodiff would write out a shifted copy of the window for each tap, and another of its gradient."""
    time = visible.shape[2]
    products = (_seen(window[:, k : k + time], visible[k]) * tap for k, tap in enumerate(taps))
    return sum(products, bias).astype(window.dtype)


def _apply_taps_backward(saved: Any, d_y: Float[Array, "rows time channels"]) -> tuple[Array, Array, Array, None]:
    window, taps, _, visible = saved
    reach, time, slots = len(taps) - 1, d_y.shape[1], window.shape[1]
    d_y = jax.lax.optimization_barrier(d_y)  # or each tap would compute it again
    d_taps = jnp.stack([(_seen(window[:, k : k + time], visible[k]) * d_y).sum((0, 1)) for k in range(reach + 1)])

    # Through tap k, slot j of the window is read by token j - k.
    d_padded = jnp.pad(d_y, ((0, 0), (reach, reach), (0, 0)))
    visible = jnp.pad(visible, ((0, 0), (0, 0), (reach, reach)))
    readers = [slice(reach - k, reach - k + slots) for k in range(reach + 1)]
    d_window = sum(_seen(d_padded[:, at], visible[k, :, at]) * taps[k] for k, at in enumerate(readers))
    return jnp.asarray(d_window, window.dtype), d_taps, d_y.sum((0, 1), jnp.float32), None


_apply_taps.defvjp(lambda *inputs: (_apply_taps(*inputs), inputs), _apply_taps_backward)


def _halo(tail: Float[Array, "rows last channels"], reach: int, time_axes: Axes) -> Float[Array, "rows reach channels"]:
    """The previous shard's last inputs; zeros on the first."""
    if not time_axes:
        return jnp.zeros((tail.shape[0], reach, tail.shape[2]), tail.dtype)
    return jax.lax.ppermute(tail, time_axes, [(shard, shard + 1) for shard in range(axis_size(time_axes) - 1)])
