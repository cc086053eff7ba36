"""What the compiler says at the released widths. CI compiles a few layers; benchmarks/plans.py compiles all 52."""

import json
import re
import shutil
from collections import Counter

import jax
import numpy as np
import pytest

from launch import plan as command
from launch.command import parse
from omni_jax.api.plan import PlanSettings, RlPlanSettings, lower_step, plan_job
from omni_jax.errors import UserError
from omni_jax.hardware import GIB
from omni_jax.ops.kernels import Kernels
from omni_jax.plan.collectives import collectives
from omni_jax.plan.program import read_program
from tests.support import CHATS, CHECKPOINT, RELEASED, on_mesh


@pytest.fixture(scope="module")
def few_layers(tmp_path_factory):
    folder = shutil.copytree(RELEASED, tmp_path_factory.mktemp("few_layers"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["llm_config"] |= {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def settings(recipe, model, hardware, *flags, kind=PlanSettings):
    return parse(kind, "", ["--config", recipe, "--model", str(model), "--hardware", hardware, *flags])


def stored_shapes(program):
    """What is computed inside a fusion never reaches memory."""
    fused = {
        one.callees[0] for computation in program.values() for one in computation.values() if one.opcode == "fusion"
    }
    instructions = (one for name, computation in program.items() if name not in fused for one in computation.values())
    return {result.sizes for one in instructions for result in one.results}


def test_collectives_are_counted_by_axis_and_loop_length():
    def program(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(x * x, "context"), x)
        return jax.lax.all_gather(x, "tensor").prod(0)

    with on_mesh(1, 2, 4):
        sharded = jax.shard_map(program, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        hlo = jax.jit(sharded).lower(np.ones(1000, np.float32)).compile().as_text()
    found = Counter()
    for one in collectives(read_program(hlo), {"data": 1, "tensor": 2, "context": 4}):
        found[one.kind, one.axes] += one.bytes_sent
    assert found == {("all-reduce", ("context",)): 5 * 2 * 3 / 4 * 4000, ("all-gather", ("tensor",)): 4000}


def test_a_tpu_plan_of_a_dataset_is_marked_as_an_estimate(tmp_path, capsys):
    command.main(
        [
            "--model",
            str(CHECKPOINT),
            "--data",
            str(CHATS),
            "--hardware",
            "v6e-4",
            "--output",
            str(tmp_path / "plan.json"),
        ]
    )
    result = json.loads((tmp_path / "plan.json").read_text())
    assert (result["method"], result["fits"], result["mesh"]["data"]) == ("estimated", True, 4)
    assert result["peak_bytes_per_device"] == sum(result["memory"].values())
    assert result["memory"]["optimiser moments"] == pytest.approx(2 * result["memory"]["trained weights"], rel=0.01)
    assert result["estimated_step_seconds"] == pytest.approx(sum(result["seconds"].values()))
    assert result["estimated_tokens_per_second"] > 0 == result["host_waits"]
    assert "estimated" in capsys.readouterr().out


@pytest.mark.parametrize(("hardware", "cause"), [("b7-8", "Unknown hardware"), ("v6e-8", "16 devices")])
def test_wrong_hardware_is_refused(hardware, cause):
    with pytest.raises(UserError, match=cause):
        plan_job(settings("sft_64k_h100_16", RELEASED, hardware))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "hardware"),
    [
        ("sft_v5p_128", "v5p-128"),
        pytest.param("sft_v6e_256", "v6e-256", marks=pytest.mark.rehearsal),
        ("lora_v6e_8", "v6e-8"),
    ],
)
def test_the_released_step_lowers_for_tpu_pods(recipe, hardware):
    step = lower_step(settings(recipe, RELEASED, hardware))
    assert step.trainer.frozen.execution.kernels == Kernels("pallas_tpu", "splash", "mosaic_tpu")
    names = set(re.findall(r'kernel_name = "(\w+)', step.program.as_text()))
    assert {"scan_forward", "scan_backward"} <= names, names


@pytest.mark.slow
def test_a_job_that_does_not_fit_gets_advice(few_layers):
    result = plan_job(settings("sft_v6e_256", few_layers, "v5e-4", "--batch_size", "32", "--max_image_tokens", "2048"))
    assert not result.fits and "--accumulation 32" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("rl", [False, pytest.param(True, marks=pytest.mark.rehearsal)])
def test_the_65536_token_program_moves_little_and_holds_no_dense_array(few_layers, rl):
    pytest.importorskip("jax_cuda13_plugin")
    rl_flags = ["--reward=number", "--batch_size=2", "--grpo.group_size=2", "--accumulation=2"]
    step = lower_step(
        settings("sft_64k_h100_16", few_layers, "h100-16", *rl_flags * rl, kind=RlPlanSettings if rl else PlanSettings)
    )
    assert step.trainer.frozen.execution.kernels == Kernels("pallas_gpu", "mosaic_gpu", "mosaic_gpu")
    assert step.buckets[-1].tokens == 65536 <= step.buckets[-1].patches // 2
    compiled = step.program.compile()
    program = read_program(compiled.as_text())
    moves = list(collectives(program, step.mesh))

    forward = [
        one for one in moves if "Mamba" in one.scope and "transpose" not in one.scope and "weights" not in one.scope
    ]
    assert 1e6 < sum(one.bytes_sent for one in forward if "context" in one.axes) / (1 + rl) < 5e6
    assert not [one for one in moves for shape in one.shapes if 1856 in shape]  # only expert weights are that wide
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * GIB
    shapes = stored_shapes(program)
    # Nothing outgrows the head but the audio tower's first feature maps, [..., time, bands, 256].
    assert not [
        shape for shape in shapes if np.prod(shape) > 131072 * 2688 and not (len(shape) > 3 and shape[-1] == 256)
    ]
    assert not [shape for shape in shapes if {4096, 131072} <= set(shape) or shape.count(65536) > 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "hardware", "most_bytes", "most_waits"),
    [("sft_h100_8", "h100-8", 49.5e9, 23), ("lora_h100_1", "h100-1", 20.6e9, 3)],
)
def test_a_recipes_waste_does_not_rise(recipe, hardware, most_bytes, most_waits, tmp_path):
    """Every turn of the head's loop counts. Lower these limits when a change lowers the counts."""
    pytest.importorskip("jax_cuda13_plugin")
    config = json.loads((RELEASED / "config.json").read_text())["llm_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"hybrid_override_pattern": "MEMEM*E"}))
    result = plan_job(settings(recipe, tmp_path, hardware))
    assert result.kernels == Kernels("pallas_gpu", "mosaic_gpu", "mosaic_gpu")
    assert 0.8 * most_bytes < result.overhead_bytes_per_device <= most_bytes
    assert 0 < result.host_waits <= most_waits
