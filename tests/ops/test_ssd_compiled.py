"""The scan at the released shape, lowered or compiled for hardware that is not there."""

import importlib.util
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from omni_jax.hardware import Hardware, absent_mesh
from omni_jax.ops.ssd import selective_scan
from omni_jax.sharding import SCAN, MeshShape, make_mesh, spec
from tests.ops.accelerators import compile_without_spills

MAMBA_SSM_BYTES = 1.5e9 + 4.9e9  # forward and backward at 16,384 tokens, each array counted once a kernel
ITEM_BYTES = {"pred": 1, "s8": 1, "bf16": 2, "s32": 4, "u32": 4, "f32": 4}

needs_cuda = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]")


def trace(mesh, kernel, rows, time, *, heads=64, head_size=64, state=128, backward=True):
    def forward(ids, x, dt, a, b, c):
        return selective_scan(x, dt, a, b, c, ids, kernel=kernel, chunk_size=128)[0]

    def both(dy, ids, *inputs):
        y, pull_back = jax.vjp(lambda *inputs: forward(ids, *inputs), *inputs)
        return y, pull_back(dy)

    def array(dtype, *sizes):
        sharding = jax.NamedSharding(mesh, spec(sizes, SCAN if len(sizes) > 1 else ()))
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)

    x, b = array(jnp.bfloat16, rows, time, heads, head_size), array(jnp.bfloat16, rows, time, 8, state)
    inputs = array(jnp.int32, rows, time), x, array(jnp.float32, rows, time, heads), array(jnp.float32, heads), b, b
    return jax.jit(both).trace(x, *inputs) if backward else jax.jit(forward).trace(*inputs)


def lower(hardware, shape, *arguments, **sizes):
    with absent_mesh(hardware, shape) as mesh:
        return trace(mesh, *arguments, **sizes).lower(lowering_platforms=(Hardware.named(hardware).platform,))


def bytes_of(types):
    shapes = re.findall(r"(\w+)\[([\d,]*)\]", types)
    return sum(ITEM_BYTES[dtype] * math.prod(int(size) for size in sizes.split(",") if size) for dtype, sizes in shapes)


def instructions(text):
    """(name, result types, opcode, operands) of each line of a compiled program."""
    return re.findall(r"(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)", text)


def bytes_moved(compiled):
    """Every kernel's operands and results, XLA's included."""
    lines = instructions(compiled.as_text().partition("\nENTRY")[2])
    sizes = {name: bytes_of(types) for name, types, _, _ in lines}
    return sum(
        sizes[name] + sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
        for name, _, opcode, operands in lines
        if opcode not in ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
    )


def bytes_exchanged(compiled):
    """What the collectives return, a device's own share included."""
    lines = instructions(compiled.as_text())
    return sum(bytes_of(types) for _, types, opcode, _ in lines if re.match(r"all-|collective-|reduce-scatter", opcode))


@pytest.mark.parametrize("hardware", ["v5e-16", "v5p-32", "v6e-16"])
def test_the_tpu_kernels_lower(hardware):
    assert lower(hardware, MeshShape(1, 4, 4), "pallas_tpu", 1, 65_536).as_text().count("tpu_custom_call") == 2


def test_the_tpu_kernels_lower_at_a_siblings_sizes():
    lowered = lower("v6e-1", MeshShape(), "pallas_tpu", 2, 1000, heads=128, head_size=80, state=256)
    assert lowered.as_text().count("tpu_custom_call") == 2


def test_context_shards_exchange_under_five_megabytes_and_others_nothing():
    def exchanged(*sizes):
        with jax.set_mesh(mesh := make_mesh(MeshShape(*sizes))):
            return bytes_exchanged(trace(mesh, "xla", 1, 65_536, backward=False).lower().compile())

    assert 0 < exchanged(1, 4, 4) < 5e6
    assert exchanged(1, 4, 1) == 0


@needs_cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "shape", "rows", "time"),
    [(1, MeshShape(), 1, 16_384), (1, MeshShape(), 4, 4096), (16, MeshShape(1, 4, 4), 1, 65_536)],
)
def test_the_hopper_kernels_spill_nothing_and_move_a_third_of_mamba_ssms_bytes(
    devices, shape, rows, time, monkeypatch, capfd
):
    lowering = partial(lower, f"h100-{devices}", shape, "pallas_gpu", rows, time)
    compiled = compile_without_spills(lowering, capfd, monkeypatch, kernels=4)
    if devices == 1:
        assert 1.8e9 < bytes_moved(compiled) < MAMBA_SSM_BYTES / 3


@needs_cuda
@pytest.mark.slow
def test_the_xla_form_takes_bounded_memory_on_an_older_gpu():
    compiled = lower("a100-1", MeshShape(), "xla", 1, 65_536).compile()
    x_bytes = 65_536 * 64 * 64 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x_bytes
