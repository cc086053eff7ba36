"""What the Hopper kernels are written in: 64 x 64 tiles, their matmul, and copies to and from shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from omni_jax.ops import mma
from omni_jax.ops.kernels import on_blackwell
from omni_jax.ops.ssd.chunks import Decays, in_parts

TILE = 64  # a warpgroup's matmul has 64 rows; it is also the head size
CHUNK = STATE = 2 * TILE
HALVES = (0, 1)

type Ref = Any
type Index = Any  # an int or a traced scalar
type Sum = Any  # a reference to wgmma's registers on Hopper, and an array elsewhere
type Tile = Float[Array, "tile tile"]
type Tokens = Float[Array, "rows time groups*heads*head_size"]
type Projections = Float[Array, "rows time groups*state"]
type Inputs = tuple[Tokens, Projections, Projections, Decays]
type ChunkStates = Float[Array, "rows chunks groups heads head_size state"]


def launch(kernel: Callable[..., None], grid: dict[str, int], warpgroups: int, interpret: bool, **types: Any) -> Any:
    """The last axis of `grid` runs fastest: programs that differ only there meet in the L2 cache."""
    return plgpu.kernel(
        kernel,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **types,
    )


def on_own_half(body: Callable[[int], None]) -> None:
    """Give each of two warpgroups half of a chunk's tokens, as a constant, so that acausal tiles are never built."""
    for half in HALVES:
        pl.when(jax.lax.axis_index("warpgroup") == half)(partial(body, half))


def span(index: Index, size: int = TILE) -> Any:
    return pl.ds(index * size, size)


def matrices(*shape: int, dtype: DTypeLike) -> Any:
    """Shared memory as the tensor cores read it."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def vectors(*shape: int) -> Any:
    return plgpu.SMEM(shape, jnp.float32)


def _has_wgmma() -> bool:
    return not on_blackwell()


def matmul(*pairs: tuple[Ref, Ref]) -> Tile:
    """The sum of left @ right over pairs in shared memory."""

    def accumulate(total: Sum) -> Tile:
        for left, right in pairs:
            total = add_product(total, left, right)
        return total[...]

    return with_sums(accumulate, (TILE, TILE))


def with_sums(body: Callable[..., Any], *shapes: tuple[int, int]) -> Any:
    """Call `body` with a sum of zero for each shape."""
    if _has_wgmma():
        return pl.run_scoped(body, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))
    return body(*map(mma.zeros, shapes))


def add_product(total: Sum, left: Ref | Tile, right: Ref) -> Sum:
    """On Hopper it may still be reading its operands, until the next `matmul` or `await_products`."""
    if _has_wgmma():
        plgpu.wgmma(total, left, right)
        return total
    return mma.add_product(total, left, right)


def await_products() -> None:
    if _has_wgmma():
        plgpu.wgmma_wait(0)


def fold_sums(step: Callable[..., tuple[Sum, ...]], count: int, sums: tuple[Sum, ...]) -> tuple[Sum, ...]:
    """Fold `step(index, *sums)`. A reference is updated in place, and a loop cannot carry it."""
    if _has_wgmma():

        @pl.loop(0, count)
        def _(index: Index) -> None:
            step(index, *sums)

        return sums
    return jax.lax.fori_loop(0, count, lambda index, sums: step(index, *sums), sums)


def zeros(dtype: DTypeLike = jnp.float32) -> Tile:
    return plgpu.layout_cast(jnp.zeros((TILE, TILE), dtype), plgpu.Layout.WGMMA)


def here(value: Array | int) -> Array:
    """Keep LLVM from moving this value: sunk to its use or hoisted out of a loop, it would cost registers."""
    return jax.lax.optimization_barrier(jnp.asarray(value))


def spread(vector: Ref, half: int, axis: int) -> Tile:
    """A tile whose entries follow half of `vector` along `axis`."""
    values = plgpu.load(vector.at[span(half)], layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (TILE, TILE), (axis,)), plgpu.Layout.WGMMA)


def ranks(document: Int[Array, "rows chunks size"]) -> Int[Array, "rows chunks size"]:
    """Positions, with a gap of a whole chunk between documents: one subtraction then gives the mask."""
    return (CHUNK * document + jnp.arange(CHUNK)).astype(jnp.int32)


def scaled(tokens: Ref, weight: Ref, half: int) -> list[Tile]:
    """Half of the tokens, each times its weight, as two parts for matmuls."""
    return in_parts(tokens[span(half)].astype(jnp.float32) * spread(weight, half, 0), tokens.dtype)


def visible(rank: Ref, source: int, target: int, source_axis: int) -> Bool[Array, "tile tile"]:
    """Which tokens of the half `target` see which of the half `source`."""
    distance = spread(rank, target, 1 - source_axis) - spread(rank, source, source_axis)
    return (distance >= 0) & (distance < CHUNK)


def decay(elapsed: Ref, source: int, target: int, source_axis: int) -> Tile:
    """Right where `visible`, and finite elsewhere, so the mask is applied once a group and not once a head."""
    return jnp.exp(jnp.minimum(spread(elapsed, target, 1 - source_axis) - spread(elapsed, source, source_axis), 0.0))


def send(tile: Tile, buffer: Ref, destination: Ref) -> None:
    """Start a copy to HBM through `buffer`. A kernel waits for its last one before it ends."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    buffer[...] = tile.astype(buffer.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, destination)


@dataclass(frozen=True)
class Stream:
    """Blocks that are copied from HBM some steps ahead of their use, into a ring of buffers."""

    sources: Callable[[Index], Sequence[Ref]]
    steps: int
    buffers: Sequence[Ref]
    filled: Ref
    released: Ref | None = None

    @staticmethod
    def scratch(*buffers: Any, shared: bool) -> list[Any]:
        """Each buffer starts with the ring's depth. `shared` is for two warpgroups."""
        depth = buffers[0].shape[0]
        released = [plgpu.Barrier(num_barriers=depth)] if shared else []
        return [buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=depth), *released]

    @property
    def depth(self) -> int:
        return self.buffers[0].shape[0]

    def start(self) -> None:
        for step in range(min(self.depth, self.steps)):
            self._fetch(step)

    def wait(self, step: Index) -> list[Ref]:
        plgpu.barrier_wait(self.filled.at[self._slot(step)])
        return self.blocks(step)

    def blocks(self, step: Index) -> list[Ref]:
        slot = here(self._slot(step))
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Index, refill: bool = True) -> None:
        """Of two warpgroups exactly one refills, once the other has let go."""
        plgpu.commit_smem()  # orders our reads and writes before the copy that overwrites them
        if self.released is not None:
            (plgpu.barrier_wait if refill else plgpu.barrier_arrive)(self.released.at[self._slot(step)])
        if refill:
            pl.when(step + self.depth < self.steps)(lambda: self._fetch(step + self.depth))

    def _fetch(self, step: Index) -> None:
        for source, buffer in zip(self.sources(step), self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[self._slot(step)], self.filled.at[self._slot(step)])

    def _slot(self, step: Index) -> Index:
        return step % self.depth if isinstance(step, int) else jax.lax.rem(step, self.depth)


def group_stream(b: Ref, c: Ref, rank: Ref, ring: Ref) -> Stream:
    """What the heads of this program's group and chunk share, as a stream of one step."""
    row, chunk, group = map(jax.lax.axis_index, ("row", "chunk", "group"))
    place = row, span(chunk, CHUNK), span(group, STATE)
    return Stream(lambda _: [b.at[place], c.at[place], rank.at[row, chunk]], 1, *ring)


def group_ring(dtype: DTypeLike) -> list[Any]:
    projection = matrices(1, CHUNK, STATE, dtype=dtype)
    return Stream.scratch(projection, projection, plgpu.SMEM((1, CHUNK), jnp.int32), shared=False)
