"""Building blocks. A module is built as shapes only; loading fills it. Weights keep the checkpoint's names and axes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from omni_jax.ops.kernels import Kernels
from omni_jax.ops.linear import linear
from omni_jax.sharding import REPLICATED, shard

type Recompute = Literal["all", "selective", "none"]

_ALWAYS_KEPT = ("routing", "small")  # names of values that cost little to keep, and more to compute again


@dataclass(frozen=True)
class Execution:
    """How the model runs. None of it changes what is computed, rounding aside."""

    dtype: str = "float32"
    kernels: Kernels = Kernels()  # noqa: RUF009 (frozen)
    recompute: Recompute = "all"

    def precision(self) -> AbstractContextManager[object]:
        """Accelerators round float32 operands to fewer bits unless told not to."""
        return jax.default_matmul_precision("highest" if self.dtype == "float32" else None)

    def recomputed[F: Callable[..., Any]](self, layer: F) -> F:
        if self.recompute == "none":
            return layer
        kept = ("projection", "attention") if self.recompute == "selective" else ()
        return jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*_ALWAYS_KEPT, *kept))  # type: ignore[return-value]


class Buffer(nnx.Variable):
    """A weight that no gradient trains."""


def parameter(*shape: int, split: tuple[int, ...] = ()) -> nnx.Param:
    """`split` lists the dimensions to shard at rest, best first."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), split=split)


class Matrix(nnx.Param):
    """A weight that is only ever multiplied in the activations' dtype, so a step can cast it once."""


def matrix(*shape: int, split: tuple[int, ...]) -> Matrix:
    return Matrix(jax.ShapeDtypeStruct(shape, jnp.float32), split=split)


def buffer(*shape: int) -> Buffer:
    return Buffer(jax.ShapeDtypeStruct(shape, jnp.float32), split=())


@jax.named_scope("weights")
def gathered(weight: nnx.Variable, dtype: DTypeLike) -> Array:
    """A whole copy on every device, cast first so that fewer bytes move."""
    return shard(weight[...].astype(dtype), REPLICATED)


def stacked[M: nnx.Module](block: M, depth: int) -> M:
    """`depth` blocks as one, with a leading axis on every weight, for `run_stack`."""
    return jax.tree.map(lambda weight: jax.ShapeDtypeStruct((depth, *weight.shape), weight.dtype), block)


def run_stack(blocks: nnx.Module, execution: Execution, x: Array, *context: Array) -> Array:
    apply = execution.recomputed(lambda block, x: block(x, *context))
    return jax.lax.scan(lambda x, block: (apply(block, x), None), x, blocks)[0]


def relu_squared(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x))


def rounded_once(activation: Callable[[Array], Array], x: Array) -> Array:
    """An activation of several steps, each of which would otherwise round."""
    return activation(x.astype(jnp.float32)).astype(x.dtype)


def normalize(x: Float[Array, "... width"], eps: float) -> Float[Array, "... width"]:
    """To a root mean square of 1, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


class Adapter(nnx.Module):
    """LoRA's update to a weight [..., outputs, inputs]: scale x b @ a."""

    def __init__(self, weight: nnx.Variable, rank: int, scale: float) -> None:
        *stack, outputs, inputs = weight.shape
        by_expert = tuple(dimension for dimension in weight.split if dimension == 0)
        self.a = matrix(*stack, rank, inputs, split=(*by_expert, -1))
        self.b = matrix(*stack, outputs, rank, split=(*by_expert, -2))
        self.scale = scale


def _multiply(
    x: Float[Array, "... inputs"], weight: nnx.Variable, dtype: DTypeLike | None = None
) -> Float[Array, "... outputs"]:
    return linear(x, gathered(weight, x.dtype).reshape(weight.shape[:2]), dtype)


class Linear(nnx.Module):
    """`kernel` is the unit window of a pointwise convolution, which checkpoints store as extra axes."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, kernel: tuple[int, ...] = ()) -> None:
        self.weight = matrix(outputs, inputs, *kernel, split=(-1 - len(kernel), -2 - len(kernel)))
        self.bias = parameter(outputs) if bias else nnx.data(None)
        self.adapter: Adapter | None = nnx.data(None)
        self.adaptable = not kernel

    def __call__(self, x: Float[Array, "... inputs"], dtype: DTypeLike | None = None) -> Float[Array, "... outputs"]:
        """`dtype` is that of the result, if not that of `x`."""
        y = _multiply(x, self.weight, dtype)
        if self.adapter is not None:
            y += _multiply(_multiply(x, self.adapter.a) * self.adapter.scale, self.adapter.b)
        return checkpoint_name(y if self.bias is None else y + self.bias[...].astype(x.dtype), "projection")


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width)
        self.eps = eps

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        mean_square = checkpoint_name(jnp.square(wide).mean(-1, keepdims=True), "small")
        return (wide * jax.lax.rsqrt(mean_square + self.eps) * self.weight[...]).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width)
        self.bias = parameter(width)
        self.eps = eps

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32)
        return (normalize(centred, self.eps) * self.weight[...] + self.bias[...]).astype(x.dtype)


class Filter(nnx.Module):
    """The weights of a convolution with one input channel a filter."""

    def __init__(self, channels: int, *window: int, bias: bool) -> None:
        self.weight = parameter(channels, 1, *window)
        self.bias = parameter(channels) if bias else nnx.data(None)


class Mlp(nnx.Module):
    def __init__(self, inputs: int, width: int, outputs: int, *, bias: bool = False) -> None:
        self.up_proj = Linear(inputs, width, bias=bias)
        self.down_proj = Linear(width, outputs, bias=bias)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return self.down_proj(relu_squared(self.up_proj(x)))
