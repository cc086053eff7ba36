import types

import jax
import pytest

from omni_jax.config import OmniConfig
from omni_jax.hardware import absent_mesh
from omni_jax.ops import selection
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, _small_case, choose_kernels, verified
from tests.ops.accelerators import lower_for
from tests.support import CHECKPOINT, RELEASED

SMALL = OmniConfig.from_folder(CHECKPOINT)


def test_kernels_follow_the_meshs_devices_and_the_models_sizes():
    released = OmniConfig.from_folder(RELEASED)
    assert choose_kernels(released, "bfloat16", KernelRequest()) == Kernels()
    with absent_mesh("v6e-8"):
        assert choose_kernels(released, "bfloat16", KernelRequest()) == Kernels("pallas_tpu", "splash", "mosaic_tpu")
        assert choose_kernels(SMALL, "bfloat16", KernelRequest()) == Kernels()


def test_a_sound_kernel_passes_its_check():
    assert verified(Kernels(scan="recurrence"), SMALL, "bfloat16").scan == "recurrence"


@pytest.mark.parametrize("fault", [lambda y: y * 1.1, lambda y: y * float("nan"), lambda y: 1 / 0])
@pytest.mark.parametrize(
    ("op", "module", "function"),
    [
        ("scan", "ssd", "selective_scan"),
        ("attention", "attention", "attend"),
        ("experts", "grouped_matmul", "grouped_matmul"),
    ],
)
def test_a_faulty_kernel_is_replaced_loudly(op, module, function, fault, monkeypatch, caplog):
    real = getattr(selection, module)

    def with_a_faulty_kernel(*arguments, kernel, **options):
        result = getattr(real, function)(*arguments, kernel="xla", **options)
        return result if kernel == "xla" else (fault(result[0]), None) if op == "scan" else fault(result)

    monkeypatch.setattr(selection, module, types.SimpleNamespace(**{function: with_a_faulty_kernel}))
    assert verified(Kernels(**{op: "faulty"}), SMALL, "float32") == Kernels()
    assert "KERNEL CHECK FAILED: faulty" in caplog.text


@pytest.mark.slow
def test_the_attention_check_itself_compiles_for_hopper():
    """If it did not, every run would fall back to XLA."""
    case, inputs = _small_case("attention", OmniConfig.from_folder(RELEASED), "bfloat16")

    def with_gradients(*arrays):
        value, pull_back = jax.vjp(lambda *arrays: case("mosaic_gpu", *arrays), *arrays)
        return pull_back(value)

    assert lower_for("h100-1", with_gradients, *((array.shape, array.dtype) for array in inputs)).compile()
