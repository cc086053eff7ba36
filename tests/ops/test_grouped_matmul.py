from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.ops.grouped_matmul import grouped_matmul, supports
from tests.ops.accelerators import compile_without_spills, gpu_interpreter, lower_for, tpu_interpreter
from tests.support import assert_trees_close

BFLOAT16_ROUNDING = 2**-8


def products(kernel, rows, weight, d_outputs, sizes):
    outputs, backward = jax.vjp(lambda rows, weight: grouped_matmul(rows, weight, sizes, kernel), rows, weight)
    return outputs, *backward(d_outputs)


def check(kernel, count, sizes, inputs=250, outputs=270, dtype=jnp.float32, weight_dtype=jnp.float32):
    """Unused rows and the weights of empty groups hold NaN."""
    random, sizes, used = np.random.default_rng(0), np.array(sizes, np.int32), sum(sizes)
    rows, weight, d_outputs = (
        random.normal(size=shape).astype(dtype).astype(np.float64)
        for shape in [(count, inputs), (len(sizes), outputs, inputs), (count, outputs)]
    )
    rows[used:], d_outputs[used:], weight[sizes == 0] = np.nan, np.nan, np.nan
    groups = [slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]
    expected = (
        np.concatenate([rows[group] @ matrix.T for group, matrix in zip(groups, weight, strict=True)]),
        np.concatenate([d_outputs[group] @ matrix for group, matrix in zip(groups, weight, strict=True)]),
    )
    expected_d_weight = np.stack([d_outputs[group].T @ rows[group] for group in groups])

    *by_row, d_weight = jax.jit(partial(products, kernel))(
        rows.astype(dtype), weight.astype(weight_dtype), d_outputs.astype(dtype), sizes
    )
    tolerance = {jnp.float32: 2e-6, jnp.bfloat16: BFLOAT16_ROUNDING}
    assert [array.dtype for array in (*by_row, d_weight)] == [dtype, dtype, weight_dtype]
    assert_trees_close(tuple(np.asarray(array)[:used] for array in by_row), expected, tolerance[dtype])
    assert_trees_close(d_weight, expected_d_weight, tolerance[weight_dtype])


@pytest.mark.parametrize(
    ("count", "sizes"),
    [
        (300, [0, 299, 0, 1]),
        (300, [3, 0, 130, 41]),
        (300, [0, 0, 0, 0]),
        (700, [1, 590, 20, 45, 9] + [0] * 27),
        (6, [0] * 20 + [1, 0, 2, 1, 1, 0, 1] + [0] * 5),
        (5, [2, 3]),
    ],
)
def test_xla_equals_a_product_for_each_group(count, sizes):
    check("xla", count, sizes)


def test_xla_on_small_matrices():
    check("xla", 300, [3, 0, 230, 41], inputs=24, outputs=2)


@pytest.mark.parametrize("weight_dtype", [jnp.float32, jnp.bfloat16])
def test_xla_sums_bfloat16_rows_in_float32(weight_dtype):
    check("xla", 700, [1, 590, 90] + [0] * 13, dtype=jnp.bfloat16, weight_dtype=weight_dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "interpreter"),
    [
        ("mosaic_gpu", gpu_interpreter),
        ("mma", gpu_interpreter),
        ("tcgen05", partial(gpu_interpreter, "b200")),
        ("mosaic_tpu", tpu_interpreter),
    ],
)
@pytest.mark.parametrize(
    ("count", "sizes", "weight_dtype"),
    [(403, [3, 0, 330, 41], jnp.float32), (6, [0, 1, 0, 4], jnp.bfloat16), (403, [0, 0, 0, 0], jnp.float32)],
)
def test_kernels_equal_a_product_for_each_group(kernel, interpreter, count, sizes, weight_dtype):
    with interpreter():  # like 1856, neither width is whole tiles
        check(kernel, count, sizes, inputs=320, outputs=192, dtype=jnp.bfloat16, weight_dtype=weight_dtype)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["mma", "tcgen05/wide"])
def test_a_last_block_that_slides_back_counts_each_row_once(kernel):
    with gpu_interpreter("b200"):
        check(kernel, 144, [9, 135], inputs=128, outputs=320, dtype=jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "outputs"), [(192, 64), (64, 192)])
def test_hopper_takes_an_adapters_width(inputs, outputs):
    with gpu_interpreter():
        check("mosaic_gpu", 150, [3, 0, 140], inputs, outputs, dtype=jnp.bfloat16)


def test_unsupported_shapes_are_refused():
    assert supports("xla", 3, 5, jnp.float32)
    for kernel in ("mosaic_gpu", "mma", "tcgen05", "mosaic_tpu"):
        assert supports(kernel, 2688, 1856, jnp.bfloat16)
        assert not supports(kernel, 2688, 16, jnp.bfloat16)
        assert not supports(kernel, 2688, 1856, jnp.float32)
        with pytest.raises(ValueError, match=kernel):
            check(kernel, 5, [2, 3])


RELEASED_SHAPES = [
    (150_000, 8, 2688, 1856, jnp.float32),
    (98_301, 128, 1856, 2688, jnp.bfloat16),
    (6, 128, 2688, 1856, jnp.bfloat16),
]


def lower_products(hardware, kernel, count, groups, inputs, outputs, weight_dtype):
    return lower_for(
        hardware,
        jax.shard_map(partial(products, kernel), out_specs=jax.P(), check_vma=False),
        ((count, inputs), jnp.bfloat16),
        ((groups, outputs, inputs), weight_dtype),
        ((count, outputs), jnp.bfloat16),
        ((groups,), jnp.int32),
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", RELEASED_SHAPES)
@pytest.mark.parametrize("hardware", ["v5e-1", "v5p-2", "v6e-1"])
def test_lowers_for_tpus(hardware, shape):
    assert lower_products(hardware, "mosaic_tpu", *shape).as_text().count("tpu_custom_call") == 3


@pytest.mark.slow
@pytest.mark.parametrize("shape", RELEASED_SHAPES)
def test_compiles_for_hopper(shape, capfd, monkeypatch):
    compiled = compile_without_spills(
        partial(lower_products, "h100-1", "mosaic_gpu", *shape), capfd, monkeypatch, kernels=3
    )
    assert " transpose(" not in compiled.as_text()
