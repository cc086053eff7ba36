import jax.numpy as jnp
import pytest

from omni_jax.hardware import absent_mesh
from omni_jax.ops import attention, grouped_matmul, ssd
from omni_jax.ops.kernels import name_of
from tests.ops.accelerators import tracing_for


def names(dtype=jnp.bfloat16):
    """Of each op's candidates at the released sizes."""
    lists = (
        ssd.candidates(8, 64, 128, dtype),
        attention.candidates(80, dtype),
        grouped_matmul.candidates(2688, 1856, dtype),
    )
    return [" ".join(dict.fromkeys(map(name_of, kernels))) for kernels in lists]


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ("h200", ["pallas_gpu xla", "mosaic_gpu xla", "mosaic_gpu mma xla"]),
        ("b200", ["pallas_gpu xla", "tcgen05 xla", "tcgen05 mma xla"]),
        ("a100", ["xla", "mma xla", "mma xla"]),
        ("l4", ["xla", "mma xla", "mma xla"]),
        ("t4", ["xla", "xla", "xla"]),
    ],
)
def test_candidates_follow_the_gpu(chip, expected):
    with tracing_for(chip):
        assert names() == expected
        assert names(jnp.float32) == ["xla"] * 3


def test_candidates_on_a_tpu_and_on_the_cpu():
    assert names() == ["xla"] * 3
    with absent_mesh("v6e-1"):
        assert names() == ["pallas_tpu xla", "splash xla", "mosaic_tpu xla"]


def test_a_kernel_names_its_block_sizes():
    table = grouped_matmul.KERNELS
    with tracing_for("h100"):
        assert grouped_matmul.candidates(128, 128, jnp.bfloat16)[:2] == ["mosaic_gpu", "mosaic_gpu/wide"]
        assert table.runs_here("mosaic_gpu/wide")
        assert not any(map(table.runs_here, ["mosaic_gpu/huge", "mosaic_tpu", "xla/wide", "fast"]))
    assert [table.blocks(kernel).training.columns for kernel in ("mosaic_gpu", "mosaic_gpu/wide")] == [192, 256]
    with pytest.raises(ValueError, match="mosaic_gpu/wide"):
        table.blocks("mosaic_gpu/huge")
