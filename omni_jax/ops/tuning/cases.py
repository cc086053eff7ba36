"""One device's call of an op, with inputs that reach its edges: documents, padding, states and uneven groups."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from omni_jax.ops.attention import attend
from omni_jax.ops.attention.cached import KeyValues, attend_cached
from omni_jax.ops.grouped_matmul import grouped_matmul
from omni_jax.ops.low_rank import grouped_low_rank
from omni_jax.ops.ssd import selective_scan

type Arrays = dict[str, Any]
type Seed = int | Int[Array, ""]


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    dtype: str
    gradients: bool = False
    calls: int = 1  # how much its time counts beside the op's other cases

    @abstractmethod
    def inputs(self, seed: Seed = 0) -> tuple[Arrays, Arrays]:
        """Those that have gradients, and the others. It is traced, so that the device draws them."""

    @abstractmethod
    def outputs(self, kernel: str, inputs: Arrays) -> list[Array]:
        """With zeros wherever the op promises nothing."""

    def results(self, kernel: str, varied: Arrays, fixed: Arrays) -> list[Array]:
        """The outputs, and with gradients those of a second pass too, which may be another kernel."""

        def outputs(varied: Arrays) -> list[Array]:
            return self.outputs(kernel, varied | fixed)

        if not self.gradients:
            return outputs(varied)
        values, pull_back = jax.vjp(outputs, varied)
        return [*outputs(varied), *values, *jax.tree.leaves(pull_back(values))]


def _normals(dtype: DTypeLike, seed: Seed, **shapes: tuple[int, ...]) -> Arrays:
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return {name: jax.random.normal(key, shape, dtype) for key, (name, shape) in zip(keys, shapes.items(), strict=True)}


def _documents(rows: int, time: int, longest: int) -> Int[np.ndarray, "rows time"]:
    """A short one, one of a single token, long ones, then padding. No edge is meant to meet a tile's."""
    position, short = np.arange(time), time // 9
    later = 3 + (position - short - 1) // min(longest, 2 * time // 3 + 1)
    ids = np.select([position < short, position == short, position < time - time // 50], [1, 2, later], 0)
    return np.tile(ids.astype(np.int32), (rows, 1))


def _where_real(array: Array, segment_ids: Int[Array, "rows time"]) -> Array:
    return jnp.where(segment_ids[..., None, None] > 0, array, 0)


@dataclass(frozen=True, kw_only=True)
class ScanCase(Case):
    rows: int
    time: int
    heads: int
    head_size: int
    groups: int
    state_size: int
    chunk_size: int

    def inputs(self, seed: Seed = 0) -> tuple[Arrays, Arrays]:
        tokens, projection = (self.rows, self.time, self.heads), (self.rows, self.time, self.groups, self.state_size)
        varied = _normals(self.dtype, seed, x=(*tokens, self.head_size), b=projection, c=projection)
        state = (self.rows, self.heads, self.head_size, self.state_size)
        varied |= _normals(jnp.float32, seed + 1, dt=tokens, state=state)
        varied["dt"] = jax.nn.softplus(varied["dt"] - 3)
        decay = -np.geomspace(0.05, 4, self.heads, dtype=np.float32)  # the slowest heads remember over several chunks
        return varied, {"a": decay, "segment_ids": _documents(self.rows, self.time, self.time)}

    def outputs(self, kernel: str, inputs: Arrays) -> list[Array]:
        arguments = (inputs[name] for name in ("x", "dt", "a", "b", "c", "segment_ids", "state"))
        y, final_state = selective_scan(*arguments, kernel=kernel, chunk_size=self.chunk_size)
        return [_where_real(y, inputs["segment_ids"]), final_state]


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    rows: int
    time: int
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = True
    longest: int | None = None

    def inputs(self, seed: Seed = 0) -> tuple[Arrays, Arrays]:
        query, key = ((self.rows, self.time, heads, self.head_size) for heads in (self.heads, self.kv_heads))
        segment_ids = _documents(self.rows, self.time, self.longest or self.time)
        return _normals(self.dtype, seed, query=query, key=key, value=key), {"segment_ids": segment_ids}

    def outputs(self, kernel: str, inputs: Arrays) -> list[Array]:
        mixed = attend(**inputs, causal=self.causal, kernel=kernel, longest=self.longest)
        return [_where_real(mixed, inputs["segment_ids"])]


@dataclass(frozen=True, kw_only=True)
class PrefillCase(AttentionCase):
    """Attention of a prompt's chunk over a cache. The last row's chunk fills its cache."""

    def inputs(self, seed: Seed = 0) -> tuple[Arrays, Arrays]:
        varied, fixed = super().inputs(seed)
        context = 2 * self.time + 127  # the last block is not whole, and has enough keys to be missed
        shape = (self.rows, context, self.kv_heads, self.head_size)
        room = context - np.count_nonzero(fixed["segment_ids"][-1])
        lengths = room * jnp.arange(1, self.rows + 1) // self.rows
        return varied, fixed | {
            "cache": KeyValues(**_normals(self.dtype, seed + 1, keys=shape, values=shape), lengths=lengths)
        }

    def outputs(self, kernel: str, inputs: Arrays) -> list[Array]:
        return [_where_real(attend_cached(**inputs, kernel=kernel)[0], inputs["segment_ids"])]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _fill_spare_rows(array: Array, used: int, value: float, gradient: float) -> Array:
    """Rows from `used` on become `value`, and in the backward pass `gradient`."""
    return jnp.where(jnp.arange(len(array))[:, None] < used, array, value)


_fill_spare_rows.defvjp(
    lambda array, *settings: (_fill_spare_rows(array, *settings), None),
    lambda used, value, gradient, _, d_array: (_fill_spare_rows(d_array, used, gradient, value),),
)


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(Case):
    rows: int  # in use
    spare_rows: int  # past the last expert's
    experts: int
    input_width: int
    output_width: int
    weight_dtype: str
    adapter_rank: int | None

    def inputs(self, seed: Seed = 0) -> tuple[Arrays, Arrays]:
        varied = _normals(self.dtype, seed, rows=(self.rows + self.spare_rows, self.input_width))
        if rank := self.adapter_rank:
            a, b = (self.experts, rank, self.input_width), (self.experts, self.output_width, rank)
            varied |= _normals(self.weight_dtype, seed + 1, a=a, b=b)
        shape = (self.experts, self.output_width, self.input_width)
        weight = _normals(self.weight_dtype, seed + 2, weight=shape)
        fixed = {"sizes": self._sizes()}
        return (varied, fixed | weight) if self.adapter_rank else (varied | weight, fixed)

    def _sizes(self) -> Int[np.ndarray, " experts"]:
        """As uneven as a real router's, with the second expert left out."""
        random = np.random.default_rng(0)
        shares = random.exponential(size=self.experts) * (np.arange(self.experts) != 1)
        return random.multinomial(self.rows, shares / shares.sum()).astype(np.int32)

    def outputs(self, kernel: str, inputs: Arrays) -> list[Array]:
        def on_device(inputs: Arrays) -> list[Array]:
            rows, sizes = inputs["rows"], inputs["sizes"]
            products = [grouped_matmul(rows, inputs["weight"], sizes, kernel=kernel)]
            if self.adapter_rank:
                # This scale gives the adapter's gradient the size of the weight's, so that neither hides the other.
                scale = self.adapter_rank**-0.5
                products.append(grouped_low_rank(rows, inputs["a"], inputs["b"], sizes, scale, kernel=kernel))
            return products

        # In both directions, spare rows reach the kernel as NaN, and what it leaves in them is cleared.
        inputs = inputs | {"rows": _fill_spare_rows(inputs["rows"], self.rows, np.nan, 0)}
        products = jax.shard_map(on_device, out_specs=jax.P(), check_vma=False)(inputs)
        return [_fill_spare_rows(product, self.rows, 0, np.nan) for product in products]
