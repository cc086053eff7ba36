"""Compiled peak memory at the released size, without a GPU: `python -m benchmarks.plans [NAME ...]`.

It needs jax[cuda13], and takes a few minutes for each name.
"""

import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from launch.command import parse_job
from omni_jax.api.plan import PlanSettings, RlPlanSettings, plan_job
from omni_jax.api.session import ModelSettings, choose_execution
from omni_jax.batch import Batch, Bucket
from omni_jax.data.collate import batch_shapes
from omni_jax.generate import programs
from omni_jax.generate.engine import PREFILL_CHUNK
from omni_jax.hardware import GIB, absent_mesh
from omni_jax.plan.memory import bytes_a_device

RELEASED = str(Path(__file__).parents[1] / "tests" / "fixtures" / "released")
# The most GiB a GPU that each job may take.
LIMITS = {
    "sft_h100_8": 72,
    "sft_64k_h100_16": 50,
    "sft_256k_h100_16": 72,
    "lora_h100_1": 76,
    "lora_h100_8": 20,
    "grpo_h100_16": 72,
    "grpo_64k_h100_16": 72,
    "prompt": 72,
}
# Rows of 65,536 tokens with per-token values, at tensor 4 x context 4: the step that a presharded batch reaches.
_LONG_ROLLOUTS = "sft_64k_h100_16 --reward number --batch_size 2 --accumulation 2 --grpo.group_size 2 --slots 2"


def recipe_bytes(name: str) -> int:
    recipe = _LONG_ROLLOUTS.split() if name == "grpo_64k_h100_16" else [name]
    flags = ["--config", *recipe, "--model", RELEASED, "--hardware", f"h100-{name.rpartition('_')[2]}"]
    return plan_job(parse_job(PlanSettings, RlPlanSettings, None, flags)).peak_bytes_per_device


def prompt_bytes(model: str = RELEASED, context: int = 262_144) -> int:
    """On one H100: the weights, the prompt's cache and the slot's, and the hungrier of prefill and the vision tower."""
    settings, like = ModelSettings(model=model), jax.ShapeDtypeStruct
    source = settings.source(weights=False)
    config = source.config
    assert config.vision
    with absent_mesh("h100-1") as mesh:
        built = source.build(choose_execution(settings, config, "all"))
        blueprint, weights = programs.blueprint_of(built), source.targets(built, mesh)
        cache = programs.new_cache.eval_shape(blueprint, 1, context)
        chunk = (
            like((1, PREFILL_CHUNK), jnp.int32),
            like((1, PREFILL_CHUNK, config.language.width), jnp.bfloat16),
            like((1, PREFILL_CHUNK), jnp.bool_),
            like((1,), jnp.int32),
        )
        picture: Batch = batch_shapes(config, 1, Bucket(1, config.vision.longest_item, video=True))
        traces = (
            programs.prefill.trace(blueprint, weights, cache, *chunk),
            programs.encode.trace(blueprint, weights, picture),
        )
        analyses = [trace.lower(lowering_platforms=("cuda",)).compile().memory_analysis() for trace in traces]
    return bytes_a_device((weights, cache, cache)) + max(analysis.temp_size_in_bytes for analysis in analyses)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for name in sys.argv[1:] or LIMITS:
        started = time.perf_counter(), time.process_time()
        peak = prompt_bytes() if name == "prompt" else recipe_bytes(name)
        wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
        print(f"{name}: {peak / GIB:.1f} GiB a GPU; compiled in {wall:.0f} s ({cpu:.0f} s of CPU)", flush=True)
        assert peak <= LIMITS[name] * GIB, f"over its limit of {LIMITS[name]} GiB"
        jax.clear_caches()
