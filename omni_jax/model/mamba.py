"""The Mamba-2 mixer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.config import LanguageConfig
from omni_jax.model.layers import Execution, Filter, Linear, normalize, parameter, rounded_once
from omni_jax.ops.convolution import causal_convolution
from omni_jax.ops.ssd import selective_scan
from omni_jax.sharding import TOKENS, shard


class MambaMemory(NamedTuple):
    """All that a mixer keeps of the tokens before."""

    state: Float[Array, "rows heads head_size state"]
    histories: tuple[Float[Array, "rows reach channels"], ...]  # of x, B and C


def _unflatten(x: Float[Array, "rows time width"], parts: int) -> Float[Array, "rows time parts size"]:
    return x.reshape(*x.shape[:2], parts, -1)


class Mamba(nnx.Module):
    def __init__(self, config: LanguageConfig, execution: Execution) -> None:
        self.config = mamba = config.mamba
        self.kernel = execution.kernels.scan
        self.norm_eps = config.norm_eps
        inner, grouped = mamba.heads * mamba.head_size, mamba.groups * mamba.state_size
        self.widths = (inner, grouped, grouped)  # of x, B and C
        self.in_proj = Linear(config.width, inner + sum(self.widths) + mamba.heads)
        self.conv1d = Filter(sum(self.widths), mamba.conv_taps, bias=mamba.conv_bias)
        self.dt_bias = parameter(mamba.heads)
        self.A_log = parameter(mamba.heads)
        self.D = parameter(mamba.heads)
        self.norm_weight = parameter(inner)
        self.out_proj = Linear(inner, config.width)

    def __call__(
        self, hidden: Float[Array, "rows time width"], segment_ids: Int[Array, "rows time"], memory: MambaMemory | None
    ) -> tuple[Float[Array, "rows time width"], MambaMemory | None]:
        config = self.config
        state, histories = memory or (None, (None,) * len(self.widths))
        z, *xbc, dt = jnp.split(self.in_proj(hidden), np.cumsum((self.widths[0], *self.widths)), axis=-1)
        (x, b, c), histories = self._convolve(xbc, segment_ids, histories)
        x, b, c = _unflatten(x, config.heads), _unflatten(b, config.groups), _unflatten(c, config.groups)

        dt = jnp.clip(jax.nn.softplus(dt.astype(jnp.float32) + self.dt_bias[...]), *config.step_limit)
        a = -jnp.exp(self.A_log[...].astype(jnp.float32))
        y, state = selective_scan(x, dt, a, b, c, segment_ids, state, kernel=self.kernel, chunk_size=config.chunk_size)
        y = shard((y + x * self.D[...].astype(jnp.float32)[:, None]).astype(x.dtype), TOKENS).reshape(z.shape)

        # Gate first, then normalise each group on its own.
        gated = (y * jax.nn.silu(z.astype(jnp.float32))).astype(y.dtype)  # XLA stores this for the backward pass
        y = normalize(_unflatten(gated, config.groups), self.norm_eps).reshape(z.shape) * self.norm_weight[...]
        return self.out_proj(y.astype(hidden.dtype)), memory and MambaMemory(state, histories)

    def _convolve(
        self, inputs: list[Array], segment_ids: Array, histories: tuple[Array | None, ...]
    ) -> tuple[list[Array], tuple[Array, ...]]:
        """x, B and C go one by one, so that each splits over devices by head."""
        edges = np.cumsum(self.widths[:-1])
        weights = jnp.split(self.conv1d.weight[...][:, 0], edges)
        biases = [None] * 3 if self.conv1d.bias is None else jnp.split(self.conv1d.bias[...], edges)
        results = [
            causal_convolution(x, weight, bias, segment_ids, history)
            for x, weight, bias, history in zip(inputs, weights, biases, histories, strict=True)
        ]
        # Without the barrier XLA would convolve again inside each reader.
        outputs = [jax.lax.optimization_barrier(rounded_once(jax.nn.silu, y)) for y, _ in results]
        return outputs, tuple(history for _, history in results)
