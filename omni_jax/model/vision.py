"""The RADIO vision tower, on packed patches of images and video tubelets."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.batch import NO_MEDIA, Patches
from omni_jax.config import VisionConfig
from omni_jax.model.layers import Execution, LayerNorm, Linear, parameter, rounded_once, run_stack, stacked
from omni_jax.ops.attention import attend, query_dtype
from omni_jax.ops.costs import attention_cost
from omni_jax.ops.tokenwise import tokenwise


def _sample_table(
    table: Float[Array, "side side width"], positions: Int[Array, "slots 3"]
) -> Float[Array, "slots width"]:
    """What resizing the table bilinearly to a square on the grid's longer side would hold at each patch."""
    side = len(table)
    centres = jnp.clip((positions[:, :2] + 0.5) * (side / jnp.maximum(positions[:, 2:], 1)) - 0.5, 0, side - 1)
    low = centres.astype(jnp.int32)
    corners = ((low, 1 - (centres - low)), (jnp.minimum(low + 1, side - 1), centres - low))
    return jnp.asarray(
        sum(
            table[rows[:, 0], columns[:, 1]] * (row_weights[:, :1] * column_weights[:, 1:])
            for rows, row_weights in corners
            for columns, column_weights in corners
        )
    )


class PatchEmbedder(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.embedder = Linear(config.patch_values, config.width)
        if config.tubelet_frames > 1:
            self.video_embedder = Linear(config.tubelet_frames * config.patch_values, config.width)
        self.pos_embed = parameter(1, config.table_side**2, config.width, split=(-1,))
        self.prefix = parameter(config.prefix_tokens, config.width)

    def __call__(self, patches: Patches, dtype: str) -> Float[Array, "rows slots width"]:
        config = self.config
        pixels = patches.pixels.astype(dtype)
        x = self.embedder(pixels[..., : config.patch_values])
        if pixels.shape[-1] > config.patch_values:
            x = jnp.where(patches.is_video[..., None], self.video_embedder(pixels), x)

        def place(tables: tuple[Array, Array], x: Array, positions: Array, prefix_index: Array) -> Array:
            table, prefix = tables
            x += _sample_table(table.reshape(config.table_side, config.table_side, -1), positions)
            return jnp.where(prefix_index[:, None] == NO_MEDIA, x, prefix[prefix_index]).astype(dtype)

        return tokenwise(place, (self.pos_embed[...], self.prefix[...]), x, patches.positions, patches.prefix_index)


class VisionBlock(nnx.Module):
    def __init__(self, config: VisionConfig, execution: Execution) -> None:
        self.heads, self.longest = config.heads, config.longest_item
        self.kernel = execution.kernels.attention
        self.norm1 = LayerNorm(config.width, config.norm_eps)
        self.qkv = Linear(config.width, 3 * config.width, bias=True)
        self.proj = Linear(config.width, config.width, bias=True)
        self.norm2 = LayerNorm(config.width, config.norm_eps)
        self.fc1 = Linear(config.width, config.mlp_width, bias=True)
        self.fc2 = Linear(config.mlp_width, config.width, bias=True)

    def __call__(
        self, x: Float[Array, "rows slots width"], segment_ids: Int[Array, "rows slots"]
    ) -> Float[Array, "rows slots width"]:
        projected = self.qkv(self.norm1(x), query_dtype(self.kernel, x.dtype))
        query, key, value = jnp.split(projected.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        key, value = key.astype(x.dtype), value.astype(x.dtype)
        with attention_cost(query, keys_seen=min(x.shape[1], self.longest)):
            mixed = attend(query, key, value, segment_ids, causal=False, kernel=self.kernel, longest=self.longest)
        x += self.proj(mixed.reshape(x.shape))
        return x + self.fc2(rounded_once(partial(jax.nn.gelu, approximate=False), self.fc1(self.norm2(x))))


class VisionTower(nnx.Module):
    def __init__(self, config: VisionConfig, execution: Execution) -> None:
        self.execution = execution
        self.patch_generator = PatchEmbedder(config)
        self.blocks = stacked(VisionBlock(config, execution), config.depth)
        self.final_norm = LayerNorm(config.width, config.norm_eps) if config.final_norm else nnx.data(None)

    def __call__(self, patches: Patches) -> Float[Array, "rows slots width"]:
        x = self.patch_generator(patches, self.execution.dtype)
        x = run_stack(self.blocks, self.execution, x, patches.segment_ids)
        return x if self.final_norm is None else self.final_norm(x)
