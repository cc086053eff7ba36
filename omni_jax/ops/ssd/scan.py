"""The public scan: it shards the arrays, folds in padding and documents, and calls the chosen form."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops.kernels import Kernel, KernelTable, name_of, on_blackwell, on_hopper, on_tpu
from omni_jax.ops.segments import document_starts
from omni_jax.ops.ssd import context, recurrence, tpu, xla
from omni_jax.ops.ssd.steps import Outputs, State, Steps
from omni_jax.sharding import SCAN, SCAN_STATE, Axes, dividing, shard

# exp(-30) is 1e-13, which float32 cannot tell from forgetting. Without a floor, one huge step would swallow the small
# ones after it in a chunk's running sum.
LOG_DECAY_FLOOR = -30.0


def _fits_tpu(heads_per_group: int, head_size: int, state: int, dtype: DTypeLike) -> bool:
    return tpu.supports(head_size, state) and jnp.dtype(dtype) in (jnp.bfloat16, jnp.float32)


def _fits_gpu_tiles(heads_per_group: int, head_size: int, state: int, dtype: DTypeLike) -> bool:
    return (head_size, state) == (64, 128)


def _fits_gpu(heads_per_group: int, head_size: int, state: int, dtype: DTypeLike) -> bool:
    return _fits_gpu_tiles(heads_per_group, head_size, state, dtype) and jnp.dtype(dtype) == jnp.bfloat16


KERNELS = KernelTable(
    "omni_jax.ops.ssd",
    {
        "pallas_gpu": Kernel("hopper", lambda: on_hopper() or on_blackwell(), _fits_gpu),
        "pallas_tpu": Kernel("tpu", on_tpu, _fits_tpu),
        # The GPU's interpreter cannot run inside a step. It also takes float32, for tight checks.
        "pallas_gpu_interpret": Kernel("hopper", lambda: False, _fits_gpu_tiles),
        "pallas_tpu_interpret": Kernel("tpu", only_on_request=True),
        "recurrence": Kernel("recurrence", only_on_request=True),
        "xla": Kernel("xla"),
    },
)


def selective_scan(
    x: Float[Array, "rows time heads head_size"],
    dt: Float[Array, "rows time heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "rows time groups state"],
    c: Float[Array, "rows time groups state"],
    segment_ids: Int[Array, "rows time"],
    initial_state: Float[Array, "rows heads head_size state"] | None = None,
    *,
    kernel: str,
    chunk_size: int,
) -> tuple[Float[Array, "rows time heads head_size"], Float[Array, "rows heads head_size state"]]:
    """S_t = exp(dt_t a) S_(t-1) + dt_t x_t b_t^T and y_t = S_t c_t, with S zeroed where a new document starts.

    Neighbouring heads share a group. Padding (segment id 0) leaves S as it is. `initial_state` belongs to the row's
    first document, and the float32 state returned follows its last real token. A kernel may override `chunk_size`.
    """
    sizes = x.shape[2] // b.shape[2], x.shape[3], b.shape[3], x.dtype
    if not supports(kernel, *sizes):
        raise ValueError(f"The {kernel} scan does not serve (heads a group, head size, state, dtype) = {sizes}.")
    rows, time, groups = (dividing(size, axes) for size, axes in zip(b.shape, SCAN, strict=False))
    by_row, by_time, by_group = rows or None, time or None, groups or None
    tokens, flags, states = P(by_row, by_time, by_group), P(by_row, by_time), P(by_row, by_group)
    inputs = x, dt, a, b, c, segment_ids != 0, document_starts(segment_ids), initial_state
    specs = tokens, tokens, P(by_group), tokens, tokens, flags, flags, None if initial_state is None else states
    scan = partial(_scan_shard, kernel=kernel, chunk_size=chunk_size, time_axes=time)
    y, final_state = jax.shard_map(scan, out_specs=(tokens, states), check_vma=False)(*jax.reshard(inputs, specs))
    return shard(y, SCAN), shard(final_state, SCAN_STATE)


def supports(kernel: str, heads_per_group: int, head_size: int, state: int, dtype: DTypeLike) -> bool:
    return KERNELS.supports(kernel, heads_per_group, head_size, state, dtype)


def candidates(heads_per_group: int, head_size: int, state: int, dtype: DTypeLike) -> list[str]:
    return KERNELS.candidates(heads_per_group, head_size, state, dtype)


def _scan_shard(
    x: Float[Array, "rows time heads head_size"],
    dt: Float[Array, "rows time heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "rows time groups state"],
    c: Float[Array, "rows time groups state"],
    real: Bool[Array, "rows time"],
    starts: Bool[Array, "rows time"],
    initial_state: Float[Array, "rows heads head_size state"] | None,
    *,
    kernel: str,
    chunk_size: int,
    time_axes: Axes,
) -> tuple[Float[Array, "rows time heads head_size"], Float[Array, "rows heads head_size state"]]:
    rows, time, heads, head_size = x.shape
    groups, state_size = b.shape[2:]
    grouped = (groups, heads // groups)
    dt = jnp.where(real[..., None], dt, 0).astype(jnp.float32)
    steps = Steps(
        x=x.reshape(rows, time, *grouped, head_size),
        dt=dt.reshape(rows, time, *grouped),
        log_decay=jnp.maximum(dt * a, LOG_DECAY_FLOOR).reshape(rows, time, *grouped),
        b=b.astype(x.dtype),
        c=c.astype(x.dtype),
        starts=starts,
    )
    if initial_state is None:
        initial_state = jnp.zeros((rows, heads, head_size, state_size), jnp.float32)
    state = initial_state.astype(jnp.float32).reshape(rows, *grouped, head_size, state_size)

    if time_axes:
        state, final_state = context.boundary_states(steps, state, time_axes)
        y, _ = _run(kernel, steps, state, chunk_size)
    else:
        y, final_state = _run(kernel, steps, state, chunk_size)
    return y.reshape(x.shape), final_state.reshape(initial_state.shape)


def _run(kernel: str, steps: Steps, state: State, chunk_size: int) -> tuple[Outputs, State]:
    name, blocks = name_of(kernel), KERNELS.blocks(kernel)
    interpret = name.endswith("_interpret")
    if name == "recurrence" or steps.x.shape[1] == 1:
        return recurrence.scan(steps, state)
    if name == "xla":
        return xla.scan(steps, state, chunk_size)
    if name.startswith("pallas_tpu"):
        return tpu.scan(steps, state, chunk_size, blocks, interpret)
    return KERNELS.module(kernel).scan(steps, state, blocks, interpret)
