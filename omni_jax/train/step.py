"""One optimiser step, and scoring: the only two programs that a batch enters."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from omni_jax.batch import Batch
from omni_jax.errors import UserError
from omni_jax.model.layers import Matrix
from omni_jax.model.mtp import one_token_on
from omni_jax.model.omni import Forward, Omni
from omni_jax.model.state import Weights, variables, with_weights
from omni_jax.ops.gather import count_documents
from omni_jax.sharding import REPLICATED, TOKENS, shard, spec
from omni_jax.train.optimizer import Optimizer
from omni_jax.weights.lora import is_adapter

type Part = Literal["language", "embeddings", "mtp", "vision", "vision_projector", "audio", "audio_projector"]
type Metrics = dict[str, Array]
# From the targets' log-probabilities (0 outside the loss mask): "loss" and any other figures, each summed over tokens.
# A figure whose name ends in _gap is a maximum instead.
type Loss = Callable[[Float[Array, "rows time"], Batch], Metrics]

_PREFIXES = {"embeddings": ("language.embeddings",), "language": ("language.", "mtp.")}
_TOWERS = ("vision", "audio")  # their projectors' paths start so too


def cross_entropy(logprobs: Float[Array, "rows time"], batch: Batch) -> Metrics:
    return {"loss": -logprobs.sum()}


class TrainState(NamedTuple):
    """What a step changes."""

    weights: Weights
    router_biases: Weights  # empty unless they are balanced
    moments: optax.ScaleByAdamState


def trainable_paths(model: Omni, frozen: Collection[Part]) -> list[str]:
    """The adapters if there are any, and otherwise every parameter outside the frozen parts."""
    paths = [path for path, variable in variables(model).items() if isinstance(variable, nnx.Param)]
    prefixes = tuple(prefix for part in frozen for prefix in _PREFIXES.get(part, (f"{part}.",)))
    trainable = [path for path in paths if is_adapter(path)] or [
        path for path in paths if not path.startswith(prefixes)
    ]
    if not trainable:
        raise UserError("Nothing is left to train: every part that this data reaches is in --freeze.")
    return trainable


def router_bias_path(layer: int, part: Part = "language") -> str:
    return f"{part}.layers.{layer}.mixer.gate.e_score_correction_bias"


def is_maximum(metric: str) -> bool:
    return metric.endswith("_gap") or metric == "exchange_rounds"


def _cast_matrices(model: Omni, weights: Weights) -> Weights:
    """Once for all passes and micro-batches. A gradient comes in the same dtype, and takes its copy's place."""
    kinds, dtype = variables(model), model.execution.dtype
    return {
        path: weight.astype(dtype) if isinstance(kinds[path], Matrix) else weight for path, weight in weights.items()
    }


def micro_batches(batch: Batch, count: int) -> Batch:
    """With a new first axis. Each takes every `count`-th row, so no row changes device."""

    def split(array: Array) -> Array:
        rows, *rest = array.shape
        rows_spec, time_spec = spec((rows // count, *rest), TOKENS)
        grouped = jnp.reshape(array, (rows // count, count, *rest), out_sharding=jax.P(rows_spec, None, time_spec))
        return grouped.swapaxes(0, 1)

    return jax.tree.map(split, batch)


@dataclass(frozen=True)
class Step:
    optimizer: Optimizer = Optimizer()  # noqa: RUF009 (frozen)
    loss: Loss = cross_entropy
    temperature: float = 1.0  # of the log-probabilities that the loss gets
    accumulation: int = 1
    router_bias_rate: float = 1e-3
    auxiliary_loss_weight: float = 0.0
    mtp_loss_weight: float = 0.0  # it acts only if the model has a multi-token prediction head

    @property
    def unreached(self) -> tuple[Part, ...]:
        """Parts that get no gradient from this step, and that weight decay alone would erode."""
        return () if self.mtp_loss_weight else ("mtp",)

    def gradients(
        self, model: Omni, weights: Weights, batch: Batch
    ) -> tuple[Weights, Metrics, dict[str, Int[Array, " experts"]]]:
        """Also each router's load. Sums are divided once, by the whole batch's counts, however it is split."""
        supervised = jnp.maximum(batch.loss_mask.sum(), 1)
        documents = jnp.maximum(count_documents(batch.segment_ids), 1)
        mtp = bool(self.mtp_loss_weight and model.config.language.mtp_pattern)
        mtp_targets = jnp.maximum(one_token_on(batch)[2].sum(), 1) if mtp else 1

        def objective(weights: Weights, batch: Batch) -> tuple[Array, tuple[Metrics, dict[str, Array]]]:
            forward = with_weights(model, weights)(batch, self.temperature, mtp=mtp, summed=self.loss is cross_entropy)
            balances = {router_bias_path(layer): balance for layer, balance in forward.balances.items()}
            sums = self.loss(forward.logprobs, batch)
            metrics = {name: total if is_maximum(name) else total / supervised for name, total in sums.items()}
            total = metrics["loss"]
            if ahead := forward.lookahead:
                balances |= {router_bias_path(layer, "mtp"): balance for layer, balance in ahead.balances.items()}
                metrics["mtp_loss"] = -ahead.logprobs.sum() / mtp_targets
                total += self.mtp_loss_weight * metrics["mtp_loss"]
            if self.auxiliary_loss_weight and balances:
                metrics["auxiliary_loss"] = sum(balance.auxiliary_loss for balance in balances.values()) / documents
                total += self.auxiliary_loss_weight * metrics["auxiliary_loss"]
            if balances:
                metrics["exchange_rounds"] = jnp.stack([balance.rounds for balance in balances.values()]).max()
            return total, (metrics, {path: balance.load for path, balance in balances.items()})

        cast = _cast_matrices(model, weights)

        @jax.jit
        def differentiate(cast: Weights, batch: Batch) -> tuple[Weights, Metrics, dict[str, Array]]:
            gradients, (metrics, loads) = jax.grad(objective, has_aux=True)(cast, batch)
            return optax.tree.cast(gradients, jnp.float32), metrics, loads

        if self.accumulation == 1:
            return differentiate(cast, batch)

        def add(totals: Any, batch: Batch) -> tuple[Any, None]:
            parts = differentiate(cast, batch)
            gradients, metrics, loads = jax.tree.map(jnp.add, totals, parts)
            maxima = {name: jnp.maximum(totals[1][name], parts[1][name]) for name in filter(is_maximum, metrics)}
            return (gradients, metrics | maxima, loads), None

        batches = micro_batches(batch, self.accumulation)
        shapes = jax.eval_shape(differentiate, cast, jax.tree.map(lambda array: array[0], batches))
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), batches)[0]

    def __call__(
        self, state: TrainState, frozen: Omni, batch: Batch, learning_rate: Float[Array, ""]
    ) -> tuple[TrainState, Metrics, Weights]:
        """Also the gradients. `frozen` is the model with None in place of the weights that `state` holds."""
        model = with_weights(frozen, state.weights | state.router_biases)
        gradients, metrics, loads = self.gradients(model, state.weights, batch)
        norm = optax.tree.norm(gradients)
        matrices = [path for path, variable in variables(model).items() if variable.split and path in gradients]
        # Decay alone would erode what this batch's media do not reach, such as both projectors on text.
        decayed = {path: not path.startswith(_TOWERS) or optax.tree.norm(gradients[path]) > 0 for path in matrices}
        applied = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"]) & batch.loss_mask.any()
        weights, moments = self.optimizer.update(
            state.weights, gradients, norm, state.moments, learning_rate, decayed, applied
        )
        biases = {
            path: bias + applied * self.router_bias_rate * jnp.sign(loads[path].mean() - loads[path])
            for path, bias in state.router_biases.items()
        }
        if loads:
            metrics["expert_load"] = jnp.stack(
                [load.max() / jnp.maximum(load.mean(), 1e-9) for load in loads.values()]
            ).max()
        return TrainState(weights, biases, moments), metrics | {"grad_norm": norm, "skipped": ~applied}, gradients


@partial(jax.jit, static_argnums=0, donate_argnames=("state", "scratch"), keep_unused=True)
def train_step(
    step: Step, state: TrainState, frozen: Omni, batch: Batch, learning_rate: Array, scratch: Weights | None = None
) -> tuple[TrainState, Metrics, Weights | None]:
    """The gradients are written over `scratch`, if given, which comes back for the next step."""
    state, metrics, gradients = step(state, frozen, batch, learning_rate)
    return state, metrics, scratch and gradients


@partial(jax.jit, static_argnames="temperature")
def score_step(model: Omni, batch: Batch, temperature: float = 1.0) -> Forward:
    """Whole on every host."""
    return jax.tree.map(lambda array: shard(array, REPLICATED), model(batch, temperature)._replace(balances={}))
