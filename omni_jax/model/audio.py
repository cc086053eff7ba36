"""The Parakeet (FastConformer) audio tower, on lanes of packed clips. It always runs as in evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.batch import FRAMES_PER_TOKEN
from omni_jax.config import AudioConfig
from omni_jax.model.layers import (
    Execution,
    Filter,
    LayerNorm,
    Linear,
    buffer,
    parameter,
    rounded_once,
    run_stack,
    stacked,
)

_EPS = 1e-5

type Frames = Float[Array, "rows lanes time width"]
type Clips = Int[Array, "rows lanes time"]


def _with_bias(x: Array, filter_: Filter) -> Array:
    return x if filter_.bias is None else x + filter_.bias[...]


def _halve(filter_: Filter, x: Float[Array, "rows lanes time bands channels"]) -> Array:
    """A 3 x 3 convolution of stride 2. As nine shifted products it fuses, where XLA's grouped convolution is slow."""
    time, bands = x.shape[2:4]
    padded = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)))
    weight = filter_.weight[...].astype(jnp.float32)
    taps = (padded[:, :, i : i + time : 2, j : j + bands : 2] * weight[:, 0, i, j] for i, j in np.ndindex(3, 3))
    return _with_bias(jnp.asarray(sum(taps)), filter_).astype(x.dtype)


class Subsampling(nnx.Module):
    def __init__(self, config: AudioConfig) -> None:
        channels = config.subsampling_channels
        self.first = Filter(channels, 3, 3, bias=True)
        self.depthwise = nnx.List([Filter(channels, 3, 3, bias=True) for _ in range(2)])
        self.pointwise = nnx.List([Linear(channels, channels, bias=True, kernel=(1, 1)) for _ in range(2)])
        self.linear = Linear(channels * (config.mel_bands // FRAMES_PER_TOKEN), config.width, bias=True)

    def __call__(self, mel: Float[Array, "rows lanes frames bands"], clips: Clips) -> Frames:
        def valid_only(x: Array) -> Array:
            return jnp.where(clips[:, :, :: clips.shape[2] // x.shape[2], None, None] > 0, x, 0)

        x = valid_only(jax.nn.relu(_halve(self.first, valid_only(mel[..., None]))))
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            x = valid_only(jax.nn.relu(pointwise(_halve(depthwise, x))))
        return self.linear(x.swapaxes(-1, -2).reshape(*x.shape[:3], -1))


class FeedForward(nnx.Module):
    def __init__(self, config: AudioConfig) -> None:
        self.linear1 = Linear(config.width, config.mlp_width, bias=config.linear_bias)
        self.linear2 = Linear(config.mlp_width, config.width, bias=config.linear_bias)

    def __call__(self, x: Frames) -> Frames:
        return self.linear2(rounded_once(jax.nn.silu, self.linear1(x)))


def _sinusoids(time: int, width: int) -> Float[Array, "distances width"]:
    """For distances from time - 1 down to -time; sines and cosines alternate."""
    angles = jnp.arange(time - 1, -time - 1, -1)[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(-1, width)


def _by_key(scores: Float[Array, "... time distances"]) -> Float[Array, "... time time"]:
    """Entry (i, j) is query i's score for the distance i - j: rows one shorter shift each by one more."""
    *lead, time, distances = scores.shape
    flat = scores.reshape(*lead, -1)[..., time - 1 : time - 1 + time * (distances - 1)]
    return flat.reshape(*lead, time, distances - 1)[..., :time]


class RelativeAttention(nnx.Module):
    def __init__(self, config: AudioConfig) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(config.width, config.width, bias=config.linear_bias) for _ in range(4)
        )
        self.relative_k_proj = Linear(config.width, config.width)
        self.bias_u = parameter(config.heads, config.width // config.heads)
        self.bias_v = parameter(config.heads, config.width // config.heads)

    def __call__(self, x: Frames, clips: Clips) -> Frames:
        def heads(array: Array) -> Array:
            return array.reshape(*array.shape[:-1], *self.bias_u.shape)

        query, key, value = heads(self.q_proj(x)), heads(self.k_proj(x)), heads(self.v_proj(x))
        distances = heads(self.relative_k_proj(_sinusoids(*x.shape[2:]).astype(x.dtype)))
        content = jnp.einsum("rlqhd,rlkhd->rlhqk", query + self.bias_u[...].astype(x.dtype), key)
        position = jnp.einsum("rlqhd,phd->rlhqp", query + self.bias_v[...].astype(x.dtype), distances)
        scores = (content.astype(jnp.float32) + _by_key(position)) * query.shape[-1] ** -0.5
        same_clip = clips[:, :, None, :, None] == clips[:, :, None, None, :]
        weights = jax.nn.softmax(jnp.where(same_clip, scores, -jnp.inf)).astype(x.dtype)
        return self.o_proj(jnp.einsum("rlhqk,rlkhd->rlqhd", weights, value).reshape(x.shape))


class BatchNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight, self.bias = parameter(width), parameter(width)
        self.running_mean, self.running_var = buffer(width), buffer(width)

    def __call__(self, x: Frames) -> Frames:
        scale = self.weight[...] * jax.lax.rsqrt(self.running_var[...].astype(jnp.float32) + _EPS)
        return (x - self.running_mean[...]) * scale + self.bias[...]


class ConvolutionModule(nnx.Module):
    def __init__(self, config: AudioConfig) -> None:
        self.pointwise_conv1 = Linear(config.width, 2 * config.width, bias=config.conv_bias, kernel=(1,))
        self.depthwise_conv = Filter(config.width, config.conv_taps, bias=config.conv_bias)
        self.norm = BatchNorm(config.width)
        self.pointwise_conv2 = Linear(config.width, config.width, bias=config.conv_bias, kernel=(1,))

    def __call__(self, x: Frames, clips: Clips) -> Frames:
        weight = self.depthwise_conv.weight[...][:, 0].astype(jnp.float32)
        time, taps = x.shape[2], weight.shape[1]
        margins = ((0, 0), (0, 0), (taps // 2, taps // 2), (0, 0))
        gated, around = (
            jnp.pad(rounded_once(jax.nn.glu, self.pointwise_conv1(x)), margins),
            jnp.pad(clips[..., None], margins),
        )
        mixed = sum(
            jnp.where(around[:, :, tap : tap + time] == clips[..., None], gated[:, :, tap : tap + time], 0)
            * weight[:, tap]
            for tap in range(taps)
        )
        return self.pointwise_conv2(
            jax.nn.silu(self.norm(_with_bias(jnp.asarray(mixed), self.depthwise_conv))).astype(x.dtype)
        )


class ConformerBlock(nnx.Module):
    def __init__(self, config: AudioConfig) -> None:
        self.norm_feed_forward1, self.feed_forward1 = LayerNorm(config.width, _EPS), FeedForward(config)
        self.norm_self_att, self.self_attn = LayerNorm(config.width, _EPS), RelativeAttention(config)
        self.norm_conv, self.conv = LayerNorm(config.width, _EPS), ConvolutionModule(config)
        self.norm_feed_forward2, self.feed_forward2 = LayerNorm(config.width, _EPS), FeedForward(config)
        self.norm_out = LayerNorm(config.width, _EPS)

    def __call__(self, x: Frames, clips: Clips) -> Frames:
        x += 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        x += self.self_attn(self.norm_self_att(x), clips)
        x += self.conv(self.norm_conv(x), clips)
        x += 0.5 * self.feed_forward2(self.norm_feed_forward2(x))
        return self.norm_out(x)


class AudioTower(nnx.Module):
    def __init__(self, config: AudioConfig, execution: Execution) -> None:
        self.execution = execution
        self.input_scale = config.width**0.5 if config.scale_input else 1.0
        self.subsampling = Subsampling(config)
        self.layers = stacked(ConformerBlock(config), config.depth)

    def __call__(self, mel: Float[Array, "rows lanes frames bands"], segment_ids: Clips) -> Frames:
        subsample = self.execution.recomputed(Subsampling.__call__)
        x = subsample(self.subsampling, mel.astype(self.execution.dtype), segment_ids) * self.input_scale
        return run_stack(self.layers, self.execution, x, segment_ids[:, :, ::FRAMES_PER_TOKEN])
