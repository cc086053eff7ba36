"""A model's live weights with their optimiser."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from omni_jax.batch import Batch
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, weights_of, with_weights
from omni_jax.sharding import on_cpu
from omni_jax.train.optimizer import moment_shapes
from omni_jax.train.step import Metrics, Part, Step, TrainState, train_step, trainable_paths
from omni_jax.weights.run import SavedRun
from omni_jax.weights.source import Source


def _zeros[T](shapes: T) -> T:
    """As one program: array by array, each shape would compile its own."""
    places = jax.tree.map(lambda like: like.sharding, shapes)
    return jax.jit(lambda: jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes), out_shardings=places)()


def read_figures(metrics: Metrics) -> dict[str, float]:
    """It waits for the step that gives them."""
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


@dataclass
class Trainer:
    definition: Step
    state: TrainState
    frozen: Omni  # with None in place of the weights that `state` holds
    _scratch: Weights | None = None

    @classmethod
    def abstract(cls, source: Source, model: Omni, mesh: Mesh, step: Step, freeze: Collection[Part]) -> Self:
        """Every array as a shape with its dtype and place: enough to compile the step, and what `loaded` fills."""
        trainable = trainable_paths(model, {*freeze, *step.unreached})
        # A router's bias moves only while the router itself trains, so never under LoRA.
        routers = [path for path in trainable if path.endswith(".gate.weight") and step.router_bias_rate]
        biases = [path.removesuffix("weight") + "e_score_correction_bias" for path in routers]
        targets = source.targets(model, mesh, float32={*trainable, *biases})
        weights, router_biases = ({path: targets[path] for path in paths} for paths in (trainable, biases))
        frozen = with_weights(model, targets | dict.fromkeys(weights | router_biases))
        # On the CPU, XLA maps fresh memory each step, and faulting in the gradients' share would take a tenth of it.
        scratch = weights if on_cpu() else None
        moments = moment_shapes(weights, step.optimizer.moments_dtype)
        return cls(step, TrainState(weights, router_biases, moments), frozen, scratch)

    def loaded(self, source: Source, seed: int, resume: SavedRun | None = None) -> Self:
        weights = resume.read_weights(weights_of(self.model)) if resume else {}
        weights |= source.read({path: w for path, w in weights_of(self.model).items() if path not in weights}, seed)
        # On the CPU a loaded array is NumPy's memory, and the first step would copy them all at once.
        trained, biases = ({path: weights.pop(path).copy() for path in paths} for paths in self.state[:2])
        scratch, moments = _zeros((self._scratch, None if resume else self.state.moments))
        if resume:
            moments = optax.ScaleByAdamState(**resume.load(moments=self.state.moments._asdict())["moments"])
        state = TrainState(trained, biases, moments)
        return type(self)(self.definition, state, with_weights(self.frozen, weights), scratch)

    @property
    def changing(self) -> Weights:
        return self.state.weights | self.state.router_biases

    @property
    def model(self) -> Omni:
        """It shares the live arrays, which the next step consumes."""
        return with_weights(self.frozen, self.changing)

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The program that `dispatch` runs. The trainer and the batch may be abstract."""
        return train_step.trace(self.definition, self.state, self.frozen, batch, np.float32(0), self._scratch)

    def dispatch(self, batch: Batch, learning_rate: float) -> Metrics:
        """Queue a step on the devices, without waiting for it."""
        self.state, metrics, self._scratch = train_step(
            self.definition, self.state, self.frozen, batch, np.float32(learning_rate), self._scratch
        )
        return metrics

    def step(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        return read_figures(self.dispatch(batch, learning_rate))
