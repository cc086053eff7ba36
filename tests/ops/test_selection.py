import pytest

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.hardware import absent_mesh
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, choose_kernels
from tests.support import CHECKPOINT, RELEASED

SMALL, FULL = OmniConfig.from_folder(CHECKPOINT), OmniConfig.from_folder(RELEASED)


def test_kernels_follow_the_meshs_devices_and_the_models_sizes():
    assert choose_kernels(FULL, "bfloat16", KernelRequest()) == Kernels()
    with absent_mesh("v6e-8"):
        assert choose_kernels(FULL, "bfloat16", KernelRequest()) == Kernels("pallas_tpu", "splash", "mosaic_tpu")
        assert choose_kernels(SMALL, "bfloat16", KernelRequest()) == Kernels()
        assert choose_kernels(FULL, "bfloat16", KernelRequest(scan="pallas_tpu/long")).scan == "pallas_tpu/long"


@pytest.mark.parametrize("kernel", ["pallas_gpu", "pallas_tpu/huge", "fastest"])
def test_a_kernel_that_cannot_run_is_refused_with_those_that_can(kernel):
    with absent_mesh("v6e-8"), pytest.raises(UserError, match=f"--kernels.scan {kernel} .* pallas_tpu/long, .*xla"):
        choose_kernels(FULL, "bfloat16", KernelRequest(scan=kernel))
