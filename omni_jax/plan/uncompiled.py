"""How long a step should take where there is no compiler to ask: a rougher estimate, from the model's sizes."""

import math

import jax.numpy as jnp

from omni_jax.batch import Batch, Bucket
from omni_jax.config import EXPERTS
from omni_jax.hardware import Chip
from omni_jax.model.state import weights_of
from omni_jax.ops.device_groups import DeviceGroups
from omni_jax.plan.memory import bytes_a_device
from omni_jax.plan.rates import Rates
from omni_jax.plan.timing import COLLECTIVES, Timing
from omni_jax.sharding import AXES, EVERY_AXIS, axis_size, dividing
from omni_jax.train.flops import FlopCounter
from omni_jax.train.trainer import Trainer

# How often a layer reads or writes an array of tokens x width outside its matmuls, as compiled for GPUs.
_PASSES_A_LAYER = 120
# Tokens go to the experts and back, forwards and backwards, and are gathered again for the weights' gradient.
_TOKEN_TRANSFERS = 5


def time_from_sizes(trainer: Trainer, batch: Batch, bucket: Bucket, chip: Chip) -> Timing:
    """For the current mesh. A TPU runs its loops itself, so it never waits for the host."""
    model, rates, devices = trainer.model, Rates.of(chip), axis_size(AXES)
    language, parts = model.config.language, trainer.definition.accumulation
    value_bytes = jnp.dtype(model.execution.dtype).itemsize
    token_values = math.prod(batch.token_ids.shape) * language.width // devices

    count = FlopCounter(model, trainer.state.weights)
    flops = count.of_full_row(bucket)
    if model.execution.recompute == "all":
        flops += count.recomputed_a_token * bucket.tokens
    flops_a_second = rates.float32 if model.execution.dtype == "float32" else rates.grouped
    state_bytes = 2 * bytes_a_device(trainer.state) + 3 * parts * bytes_a_device(trainer.state.weights)
    moved = state_bytes + _PASSES_A_LAYER * len(language.pattern) * token_values * value_bytes
    timing = Timing(overhead_bytes=moved)
    timing.seconds["matmuls"] = flops * batch.token_ids.shape[0] / devices / flops_a_second
    timing.seconds["other launches"] = moved / rates.memory

    sizes = {path: math.prod(weight.shape) for path, weight in weights_of(model).items()}
    expert_values = sum(size for path, size in sizes.items() if ".experts." in path)
    gathered, shared = (sum(sizes.values()) - expert_values) * (1 - 1 / devices), 0
    if language.experts:
        layers, axes = language.pattern.count(EXPERTS), dividing(language.experts.count, EVERY_AXIS)
        members = DeviceGroups.cheapest(axes, token_values // parts, expert_values // max(layers, 1)).size
        gathered += expert_values * (1 / members - 1 / devices)
        shared = _TOKEN_TRANSFERS * layers * (members - 1) * token_values
    # Weights are gathered twice and their gradients summed, all beside the arithmetic. Nothing hides the tokens.
    timing.wait_until(3 * parts * gathered * value_bytes / rates.link)
    timing.seconds[COLLECTIVES] += shared * value_bytes / rates.link
    return timing
