"""Our side of each case, through the functions that training and generation call."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.accelerator.cases import peer_name
from omni_jax.batch import Batch
from omni_jax.generate import programs
from omni_jax.generate.sampling import Draw
from omni_jax.model.moe import Experts
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, weights_of, with_weights
from omni_jax.ops.attention import attend
from omni_jax.ops.experts import routed_experts
from omni_jax.ops.ssd import selective_scan
from omni_jax.train.step import Step, trainable_paths

type Arrays = dict[str, Array]


def _scan(model: Omni, x: Array, dt: Array, a: Array, b: Array, c: Array, segment_ids: Array) -> Array:
    kernel, chunk_size = model.execution.kernels.scan, model.config.language.mamba.chunk_size
    return selective_scan(x, dt, a, b, c, segment_ids, kernel=kernel, chunk_size=chunk_size)[0]


def _experts(model: Omni, x: Array, up: Array, down: Array, chosen: Array, gates: Array) -> Array:
    experts = Experts(x.shape[-1], model.config.language.experts, model.execution.kernels.experts)
    return routed_experts(with_weights(experts, {"up_proj.weight": up, "down_proj.weight": down}), x, chosen, gates)


def _attention(model: Omni, q: Array, k: Array, v: Array) -> Array:
    return attend(q, k, v, jnp.ones(q.shape[:2], jnp.int32), causal=True, kernel=model.execution.kernels.attention)


def _with_gradients(op: Callable[..., Array], model: Omni, inputs: Arrays) -> Arrays:
    integers = {name: array for name, array in inputs.items() if array.dtype == jnp.int32}
    floats = {name: array for name, array in inputs.items() if name not in (*integers, "d_y")}
    y, pull_back = jax.vjp(lambda floats: op(model, **floats, **integers), floats)
    return pull_back(inputs["d_y"])[0] | {"y": y}


def _weights(model: Omni, inputs: Arrays) -> Weights:
    return {path: inputs[peer_name(path)] for path in weights_of(model)}


def _unit(model: Omni, inputs: Arrays) -> Arrays:
    weights, ids = _weights(model, inputs), inputs["token_ids"]
    batch = Batch(ids, jnp.ones_like(ids), jnp.roll(ids, -1, 1), (jnp.arange(ids.size) < ids.size - 1)[None])
    trained = {path: weights[path] for path in trainable_paths(model, ())}
    gradients, metrics, _ = Step().gradients(with_weights(model, weights), trained, batch)
    return {peer_name(path): gradient for path, gradient in gradients.items()} | {"loss": metrics["loss"][None]}


def _decoding(model: Omni, inputs: Arrays) -> Callable[[], Arrays]:
    """One dispatch a token, as in the engine. The tokens are forced, so that all sides follow the same text."""
    blueprint, weights = programs.blueprint_of(model), _weights(model, inputs)
    zero, one = jnp.zeros(1), jnp.ones(1)
    draws = [Draw(one > 0, zero, zero.astype(int), one, zero, token, one) for token in inputs["token_ids"].T]

    def decode() -> Arrays:
        cache, logprobs = programs.new_cache(blueprint, 1, len(draws)), []
        for draw in draws:
            cache, (_, logprob) = programs.decode(blueprint, weights, cache, draw)
            logprobs.append(logprob)
        return {"over_chance": jnp.concatenate(logprobs[1:]) + math.log(model.config.language.vocabulary)}

    return decode


class Programs:
    """For one choice of kernels. Cases of the same shapes share a compilation."""

    def __init__(self, model: Omni) -> None:
        ops = {"scan": _scan, "experts": _experts, "attention": _attention}
        self.model = model
        self.jitted = {kind: jax.jit(partial(_with_gradients, op, model)) for kind, op in ops.items()}
        self.jitted["unit"] = jax.jit(partial(_unit, model))

    def work(self, kind: str, inputs: Arrays) -> Callable[[], Arrays]:
        return _decoding(self.model, inputs) if kind == "decode" else partial(self.jitted[kind], inputs)
