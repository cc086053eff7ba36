"""Compiled memory and estimated speed at the released size, without a GPU: `python -m benchmarks.plans [NAME ...]`.

It needs jax[cuda13], and takes a few minutes for each name.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from launch.command import parse_job
from omni_jax.api.plan import Plan, PlanSettings, RlPlanSettings, plan_job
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
_OMNI = "--max_image_tokens 1024"  # NVIDIA's Omni figures are for receipts: a picture a row, and no sound
# The flags of each job that NVIDIA has published a speed for, and our target in tokens a second a GPU.
SPEEDS = {
    "omni_sft": (f"sft_64_rows_h100_8 {_OMNI}", 18_200),
    "text_sft": ("sft_h100_8 --seq_len 8192 --recompute selective --optimizer.moments_dtype bfloat16", 13_800),
    "omni_lora": (f"lora_h100_8 --batch_size 16 --recompute selective {_OMNI}", 13_400),
}


def _plan(recipe: str, model: str, hardware: str) -> Plan:
    flags = ["--config", *recipe.split(), "--model", model, "--hardware", hardware]
    return plan_job(parse_job(PlanSettings, RlPlanSettings, None, flags))


def _speed(plan: Plan) -> float:
    """In tokens a second a GPU."""
    return plan.estimated_tokens_per_second / int(plan.hardware.rpartition("-")[2])


def _summary(plan: Plan) -> str:
    parts = ", ".join(f"{part} {1000 * seconds:.0f}" for part, seconds in plan.seconds.items())
    return (
        f"{plan.peak_bytes_per_device / GIB:.1f} GiB a GPU; an estimated {_speed(plan):,.0f} tokens/s a GPU; "
        f"{plan.host_waits} waits; {plan.overhead_bytes_per_device / 1e9:.0f} GB of overhead; in ms: {parts}"
    )


def report_memory(name: str) -> None:
    if name == "prompt":
        peak = prompt_bytes()
        print(f"{name}: {peak / GIB:.1f} GiB a GPU")
    else:
        plan = _plan(
            _LONG_ROLLOUTS if name == "grpo_64k_h100_16" else name, RELEASED, f"h100-{name.rpartition('_')[2]}"
        )
        peak = plan.peak_bytes_per_device
        print(f"{name}: {_summary(plan)}")
        assert plan.fits
    assert peak <= LIMITS[name] * GIB, f"over its limit of {LIMITS[name]} GiB"


def report_speed(name: str) -> None:
    recipe, target = SPEEDS[name]
    with tempfile.TemporaryDirectory() as model:
        shutil.copytree(RELEASED, model, dirs_exist_ok=True)
        config = json.loads(Path(model, "config.json").read_text())
        used = config["llm_config"] if name.startswith("text") else config | {"sound_config": None}
        Path(model, "config.json").write_text(json.dumps(used))
        plan = _plan(recipe, model, "h100-8")
    print(f"{name}: {_summary(plan)}; {_speed(plan) / target:.0%} of the target")
    assert plan.fits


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
    for name in sys.argv[1:] or [*SPEEDS, *LIMITS]:
        started = time.perf_counter()
        (report_speed if name in SPEEDS else report_memory)(name)
        print(f"  compiled in {time.perf_counter() - started:.0f} s", flush=True)
        jax.clear_caches()
