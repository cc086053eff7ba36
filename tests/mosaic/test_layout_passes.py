"""The TPU kernels, forward and backward, through the layout passes of an older Mosaic. These count no VMEM.

The cases take turns over chips and block sizes. With EVERY_TPU=1 each case runs with all of them.
"""

import itertools
import os

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from omni_jax.ops import attention, grouped_matmul, ssd

pytestmark = pytest.mark.slow

CHIPS = ("v6e", "v4", "v5p", "v5e", "tpu7x")
BF16, F32 = jnp.bfloat16, jnp.float32

SCANS = {  # heads a group, head size, state, dtype
    "omni": (8, 64, 128, BF16),
    "h_47b": (32, 64, 256, BF16),
    "nano_4b": (12, 80, 128, BF16),
    "h_4b": (14, 64, 128, BF16),
    "nano_v2": (16, 80, 128, BF16),
    "super": (16, 64, 128, BF16),
    "omni_float32": (8, 64, 128, F32),
    "h_47b_float32": (32, 64, 256, F32),
}
ATTENTIONS = {  # query heads, key heads, head size, causal
    "omni": (32, 2, 128, True),
    "vision": (16, 16, 80, False),
    "nano_v2": (40, 8, 128, True),
    "h_47b": (64, 8, 128, True),
    "vision_large": (16, 16, 64, False),
}
PRODUCTS = {  # rows, inputs, outputs, the weights' dtype
    "up": (8192, 2688, 1856, F32),
    "down": (8192, 1856, 2688, F32),
    "up_frozen": (8192, 2688, 1856, BF16),
    "down_frozen": (8192, 1856, 2688, BF16),
    "up_decoding": (6, 2688, 1856, BF16),
    "down_decoding": (6, 1856, 2688, BF16),
    "latent_up": (8192, 1024, 2688, F32),
    "latent_down": (8192, 2688, 1024, F32),
    "adapter_a": (8192, 1856, 128, F32),
    "adapter_b": (8192, 128, 1856, F32),
}


def spread(cases, kernels):
    if os.environ.get("EVERY_TPU"):
        chosen = itertools.product(cases, CHIPS, kernels)
    else:
        chosen = zip(cases, itertools.cycle(CHIPS), itertools.cycle(kernels))
    return pytest.mark.parametrize(("case", "chip", "kernel"), list(chosen))


def with_gradients(function):
    def both(*inputs):
        outputs, backward = jax.vjp(function, *inputs)
        return outputs, backward(outputs)

    return both


@spread(SCANS, ssd.KERNELS.variants("pallas_tpu"))
def test_the_scan(case, chip, kernel, complaints):
    heads, head_size, state, dtype = SCANS[case]
    time, groups = 1024, 2

    def scan(x, dt, a, b, c):
        return ssd.selective_scan(x, dt, a, b, c, jnp.ones((1, time), int), kernel=kernel, chunk_size=128)

    def scoring_and_training(*inputs):
        return scan(*inputs), with_gradients(scan)(*inputs)

    x, projection = (1, time, groups * heads, head_size), ((1, time, groups, state), dtype)
    inputs = (x, dtype), (x[:3], F32), (x[2:3], F32), projection, projection
    assert complaints(chip, scoring_and_training, *inputs) == [""] * 3


@spread(ATTENTIONS, attention.KERNELS.variants("splash"))
def test_splash(case, chip, kernel, complaints):
    heads, key_heads, size, causal = ATTENTIONS[case]

    def attend(*arrays):
        return attention.attend(*arrays, jnp.ones((1, 4096), int), causal=causal, kernel=kernel)

    inputs = (((1, 4096, count, size), BF16) for count in (heads, key_heads, key_heads))
    assert complaints(chip, with_gradients(attend), *inputs) == [""] * 2


def product_complaints(complaints, chip, kernel, rows, inputs, outputs, weight_dtype, groups=8):
    def products(rows, weight, sizes):
        return with_gradients(lambda *arrays: grouped_matmul.grouped_matmul(*arrays, sizes, kernel))(rows, weight)

    arrays = ((rows, inputs), BF16), ((groups, outputs, inputs), weight_dtype), ((groups,), jnp.int32)
    return complaints(chip, jax.shard_map(products, out_specs=jax.P(), check_vma=False), *arrays)


@spread(PRODUCTS, grouped_matmul.KERNELS.variants("mosaic_tpu"))
def test_the_grouped_matmul(case, chip, kernel, complaints):
    assert product_complaints(complaints, chip, kernel, *PRODUCTS[case]) == [""] * 3


def test_the_grouped_matmul_needs_its_padding(complaints, monkeypatch):
    monkeypatch.setattr("omni_jax.ops.grouped_matmul.mosaic_tpu._LANES", 1)
    assert any(product_complaints(complaints, "v6e", "mosaic_tpu", *PRODUCTS["up"], groups=3))


def test_the_passes_refuse_what_only_lowers(complaints):
    def regroup(source, target):
        target[...] = source[...].reshape(target.shape)

    kernel = pl.pallas_call(regroup, jax.ShapeDtypeStruct((16, 12, 80), F32))
    (complaint,) = complaints("v6e", jax.shard_map(kernel, out_specs=jax.P(), check_vma=False), ((16, 960), F32))
    assert "vector-layout" in complaint
