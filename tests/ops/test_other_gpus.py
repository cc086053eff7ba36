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
from unittest import mock

import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import core

from omni_jax.hardware import Hardware, absent_mesh
from omni_jax.ops import attention, grouped_matmul
from tests.ops.test_attention import lower_attention
from tests.ops.test_grouped_matmul import lower_products


def print_programs(hardware):
    """Of each op's first candidate, with gradients. Its other block sizes are lowered, which tells if they fit."""
    with absent_mesh(hardware):
        experts = grouped_matmul.KERNELS.variants(grouped_matmul.candidates(2688, 1856, jnp.bfloat16)[0])
        flash = attention.KERNELS.variants(attention.candidates(128, jnp.bfloat16)[0])
    # Without a device to ask, Mosaic would allow an H100's shared memory.
    with mock.patch.object(core, "_SMEM_SIZE_BOUND", Hardware.named(hardware).chip.shared_memory_bytes):
        products = [lower_products(hardware, kernel, 24_576, 128, 2688, 1856, jnp.float32) for kernel in experts]
        attentions = [lower_attention(hardware, kernel, 2, 4096 + 64, 32, 2, 128, True, None) for kernel in flash]
    for first, *_ in (products, attentions):
        print(first.compile().as_text())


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
