"""The ops at the released sizes, compiled for GPUs other than Hopper.

Mosaic GPU keeps the first architecture that a process compiles for, so each chip gets a process of its own:
`python -m tests.ops.test_other_gpus CHIP`.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

from omni_jax.hardware import absent_mesh
from omni_jax.ops import attention, grouped_matmul
from tests.ops.test_attention import lower_attention
from tests.ops.test_grouped_matmul import lower_products


def print_programs(hardware):
    """Of each op's first candidate, with gradients."""
    with absent_mesh(hardware):
        experts = grouped_matmul.candidates(2688, 1856, jnp.bfloat16)[0]
        flash = attention.candidates(128, jnp.bfloat16)[0]
    print(lower_products(hardware, experts, 24_576, 128, 2688, 1856, jnp.float32).compile().as_text())
    print(lower_attention(hardware, flash, 2, 4096 + 64, 32, 2, 128, True, None).compile().as_text())


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]")
@pytest.mark.parametrize(("hardware", "architecture"), [("l4-1", "sm_89"), ("b200-1", "sm_100a")])
def test_kernels_fit_spill_nothing_and_need_no_loop(hardware, architecture):
    """The L4 runs an A100's kernels, with less shared memory."""
    command, environment = [sys.executable, "-m", __name__, hardware], os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = done.stdout + done.stderr
    assert report.count(f"for '{architecture}'") == 6
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert " while(" not in report


if __name__ == "__main__":
    print_programs(sys.argv[1])
