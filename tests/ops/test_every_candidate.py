"""What a first start runs on a GPU, compiled at the released widths. It takes minutes, so it needs EVERY_GPU=1.

Mosaic GPU keeps the first architecture that a process compiles for, so each chip gets a process of its own:
`python -m tests.ops.test_every_candidate CHIP`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental.mosaic.gpu import core

from omni_jax.config import OmniConfig
from omni_jax.hardware import Hardware, absent_mesh
from omni_jax.ops.selection import candidates
from omni_jax.ops.tuning.shares import cases_for
from omni_jax.ops.workload import Workload
from tests.ops.accelerators import lower_for
from tests.support import RELEASED

TRAINING, GENERATING = Workload(1, 4096, gradients=True), Workload(slots=8, prefill_chunk=4096)
HEADING = "Candidate: "


def lower_case(hardware, case, kernel):
    leaves, tree = jax.tree.flatten(jax.eval_shape(case.inputs))

    def results(*leaves):
        return case.results(kernel, *tree.unflatten(leaves))

    return lower_for(hardware, results, *((leaf.shape, leaf.dtype) for leaf in leaves))


def compile_candidates(hardware):
    """On an H100 all of them, and elsewhere each op's first."""
    config = OmniConfig.from_folder(RELEASED)
    for op in ("experts", "attention", "scan"):
        with absent_mesh(hardware):
            kernels = candidates(op, config, "bfloat16")[:-1]
            cases = dict.fromkeys(c for job in (TRAINING, GENERATING) for c in cases_for(op, config, "bfloat16", job))
        for kernel in kernels if hardware == "h100-1" else kernels[:1]:
            print(f"{HEADING}{kernel} for {op}", flush=True)
            for case in cases:
                lower_case(hardware, case, kernel).compile()


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("EVERY_GPU"), reason="needs EVERY_GPU=1")
@pytest.mark.parametrize(("hardware", "architecture"), [("h100-1", "sm_90a"), ("a100-1", "sm_80")])
def test_candidates_fit_and_spill_nothing(hardware, architecture, tmp_path):
    command, environment = [sys.executable, "-m", __name__, hardware], os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1"}
    with (file := tmp_path / "report.txt").open("w") as output:
        done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], stdout=output, stderr=output)
    assert done.returncode == 0, file.read_text()[-3000:]
    _, *reports = file.read_text().split(HEADING)
    assert reports
    for report in reports:
        assert f"for '{architecture}'" in report, report
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        assert "Performance Loss" not in report  # how ptxas says that it serialised the matmuls


if __name__ == "__main__":
    # Without a device to ask, Mosaic would allow an H100's shared memory.
    with mock.patch.object(core, "_SMEM_SIZE_BOUND", Hardware.named(sys.argv[1]).chip.shared_memory_bytes):
        compile_candidates(sys.argv[1])
