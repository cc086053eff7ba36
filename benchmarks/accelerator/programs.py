"""Our side of each case, through the functions that training and generation call."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.accelerator.cases import peer_name
from benchmarks.accelerator.protocol import LEARNING_RATE, LORA_RANK, ROUTER_BIAS
from omni_jax.batch import Batch
from omni_jax.generate import programs
from omni_jax.generate.sampling import Draw
from omni_jax.model.moe import Experts
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, placed_shapes, weights_of, with_weights
from omni_jax.ops.attention import attend
from omni_jax.ops.experts import routed_experts
from omni_jax.ops.ssd import selective_scan
from omni_jax.train.optimizer import moment_shapes
from omni_jax.train.step import Step, TrainState, train_step, trainable_paths
from omni_jax.weights.lora import Lora, add_adapters, initial_adapters, is_adapter

type Arrays = dict[str, Array]


class Work(NamedTuple):
    run: Callable[[], Arrays]
    lower: Callable[[], jax.stages.Lowered]  # its program
    calls: int = 1  # of that program, in one run


def _scan(model: Omni, x: Array, dt: Array, a: Array, b: Array, c: Array, segment_ids: Array) -> Array:
    kernel, chunk_size = model.execution.kernels.scan, model.config.language.mamba.chunk_size
    return selective_scan(x, dt, a, b, c, segment_ids, kernel=kernel, chunk_size=chunk_size)[0]


def _experts(model: Omni, x: Array, up: Array, down: Array, chosen: Array, gates: Array) -> Array:
    experts = Experts(x.shape[-1], model.config.language.experts, model.execution.kernels.experts)
    return routed_experts(
        with_weights(experts, {"up_proj.weight": up, "down_proj.weight": down}), x, chosen, gates
    ).outputs


def _attention(model: Omni, q: Array, k: Array, v: Array) -> Array:
    return attend(q, k, v, jnp.ones(q.shape[:2], jnp.int32), causal=True, kernel=model.execution.kernels.attention)


def _with_gradients(op: Callable[..., Array], model: Omni, inputs: Arrays) -> Arrays:
    integers = {name: array for name, array in inputs.items() if array.dtype == jnp.int32}
    floats = {name: array for name, array in inputs.items() if name not in (*integers, "d_y")}
    y, pull_back = jax.vjp(lambda floats: op(model, **floats, **integers), floats)
    return pull_back(inputs["d_y"])[0] | {"y": y}


def _weights(model: Omni, inputs: Arrays) -> Weights:
    return {path: inputs[peer_name(path)] for path in weights_of(model) if not is_adapter(path)}


@jax.jit
def _batch(ids: Array) -> Batch:
    """Each row is one document, supervised throughout."""
    return Batch(ids, jnp.ones_like(ids), jnp.roll(ids, -1, 1), jnp.ones_like(ids, bool).at[:, -1].set(False))


def _unit(model: Omni, inputs: Arrays) -> Arrays:
    weights, batch = _weights(model, inputs), _batch(inputs["token_ids"])
    trained = {path: weights[path] for path in trainable_paths(model, ())}
    gradients, metrics, _ = Step().gradients(with_weights(model, weights), trained, batch)
    return {peer_name(path): gradient for path, gradient in gradients.items()} | {"loss": metrics["loss"][None]}


@jax.jit
def _new_state(weights: Weights, router_biases: Weights) -> TrainState:
    """Copies, as a step consumes its state."""
    weights, router_biases = jax.tree.map(lambda array: jnp.array(array, jnp.float32), (weights, router_biases))
    moments = moment_shapes(jax.tree.map(jax.typeof, weights))
    return TrainState(weights, router_biases, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), moments))


def _training(model: Omni, inputs: Arrays, lora: Lora) -> Work:
    """Each run is the next step of a training run, with its optimiser."""
    model = Omni(model.config, model.execution)
    add_adapters(model, lora)
    adapters = {
        path: like for path, like in placed_shapes(model, jax.sharding.get_mesh(), {}).items() if is_adapter(path)
    }
    weights = _weights(model, inputs) | initial_adapters(adapters, seed=0)
    biases = {path: weights[path] for path in weights if path.endswith(ROUTER_BIAS) and not lora.rank}
    state = _new_state({path: weights[path] for path in trainable_paths(model, ())}, biases)
    frozen = with_weights(model, weights | dict.fromkeys(state.weights | state.router_biases))
    unchanging = frozen, _batch(inputs["token_ids"]), np.float32(LEARNING_RATE)

    def step() -> Arrays:
        nonlocal state
        state, metrics, _ = train_step(Step(), state, *unchanging)
        loss = {"over_chance": metrics["loss"][None] - math.log(model.config.language.vocabulary)}
        return (
            loss if lora.rank else loss | {"grad_norm": metrics["grad_norm"][None]}
        )  # each side draws its own adapters

    return Work(step, lambda: train_step.lower(Step(), state, *unchanging))


def _decoding(model: Omni, inputs: Arrays) -> Work:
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

    def lower() -> jax.stages.Lowered:
        return programs.decode.lower(blueprint, weights, programs.new_cache(blueprint, 1, len(draws)), draws[0])

    return Work(decode, lower, len(draws))


class Programs:
    """For one choice of kernels. Cases of the same shapes share a compilation."""

    def __init__(self, model: Omni) -> None:
        ops = {"scan": _scan, "experts": _experts, "attention": _attention}
        self.model = model
        self.jitted = {kind: jax.jit(partial(_with_gradients, op, model)) for kind, op in ops.items()}
        self.jitted["unit"] = jax.jit(partial(_unit, model))

    def work(self, kind: str, inputs: Arrays) -> Work:
        if kind in ("step", "lora"):
            return _training(self.model, inputs, Lora(LORA_RANK if kind == "lora" else None))
        if kind == "decode":
            return _decoding(self.model, inputs)
        return Work(partial(self.jitted[kind], inputs), partial(self.jitted[kind].lower, inputs))
