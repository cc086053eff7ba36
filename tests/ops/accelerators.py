"""Ways to check a kernel without its hardware."""

import contextlib
import hashlib
import importlib.util
import re
import uuid
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_calls
from jax._src.pallas.mosaic.interpret.shared_memory import Buffer
from jax._src.pallas.mosaic.interpret.utils import to_range
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState as Races
from jax._src.state.primitives import ref_set
from jax._src.state.types import ReshapeTransform
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from omni_jax.hardware import CHIPS, Hardware, absent_mesh


def lower_for(hardware, function, *shapes_and_dtypes):
    platform = Hardware.named(hardware).platform
    if platform == "cuda" and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax[cuda13]")
    with absent_mesh(hardware) as mesh:
        everywhere = jax.NamedSharding(mesh, jax.P())
        arguments = [jax.ShapeDtypeStruct(*argument, sharding=everywhere) for argument in shapes_and_dtypes]
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))


def compile_without_spills(lower, capfd, monkeypatch, kernels):
    """ptxas reports only when it runs. Both Mosaic and JAX cache by a kernel's hash, so that gets a salt."""
    salt = uuid.uuid4().bytes
    monkeypatch.setattr(mosaic_core, "hashlib", SimpleNamespace(sha256=lambda module: hashlib.sha256(salt + module)))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled = lower().compile()
    report = "".join(capfd.readouterr())
    assert report.count("for 'sm_90a'") == kernels
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert "serialized" not in report
    return compiled


@contextlib.contextmanager
def tracing_for(chip, cores=1):
    device = jax.sharding.AbstractDevice(CHIPS[chip].kind, cores, "gpu" if CHIPS[chip].compute_capability else "tpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
        yield


@contextlib.contextmanager
def mma_as_a_dot():
    """The interpreter has no `mma`, and no layouts of registers."""

    def dot(total, left, right):
        return total + jnp.dot(left, right, preferred_element_type=jnp.float32)

    with mock.patch.object(plgpu, "mma", dot), mock.patch("omni_jax.ops.mma._as_left_operand", lambda values: values):
        yield


@contextlib.contextmanager
def gpu_interpreter(chip="h100", cores=2):
    """It copies as TMA does, so it runs an older chip's kernel as a newer chip would."""
    wgmma = plgpu.wgmma

    def wgmma_from_anywhere(total, left, right):
        """The interpreter cannot take the left operand from registers, as the hardware can."""
        if not isinstance(left, jax.Array):
            return wgmma(total, left, right)
        ref_set(total, (), total[...] + jnp.dot(left, right[...], preferred_element_type=jnp.float32))
        plgpu.commit_smem()  # a tensor core's read needs no fence, but this one does

    def unless_in_registers(check):
        """The accumulators of all grid steps share one address, so the store above would look like a race."""

        def checked(self, thread, clock, key, *arguments, **options):
            if key.memory_space_id != shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS):
                check(self, thread, clock, key, *arguments, **options)

        return checked

    with (
        mock.patch.object(Races, "check_read", unless_in_registers(Races.check_read)),
        mock.patch.object(Races, "check_write", unless_in_registers(Races.check_write)),
        mock.patch.object(plgpu, "wgmma", wgmma_from_anywhere),
        mma_as_a_dot(),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        tracing_for(chip, cores),
    ):
        yield
    assert not gpu_callbacks.get_races().races_found


def _through_reshapes(access):
    """The TPU interpreter cannot index a reshaped reference, so it is handed a view as a buffer of its own."""

    def accessed(token, device, core, space, buffer, transforms, *rest, **options):
        memory = tpu_calls._get_shared_memory().mem
        name = tpu_calls.TPU_MEMORY_SPACE_NAMES[int(space)]
        owner = int(device), tpu_calls._local_core_id_or_zero_if_hbm(int(core), name)
        while reshapes := [i for i, step in enumerate(transforms) if isinstance(step, ReshapeTransform)]:
            before, reshape, transforms = (
                transforms[: reshapes[0]],
                transforms[reshapes[0]],
                transforms[reshapes[0] + 1 :],
            )
            part = memory[name, int(buffer), *owner][to_range(jax.tree.map(int, before))]
            buffer = 30_000
            memory[name, buffer, *owner] = Buffer(part.reshape(reshape.shape, copy=False))
        return access(token, device, core, space, buffer, transforms, *rest, **options)

    accessed.__wrapped__ = accessed  # copies call this
    return accessed


@contextlib.contextmanager
def tpu_interpreter():
    from tokamax._src import config

    # A TPU pads each array to whole tiles, and kernels read that padding.
    settings = pltpu.InterpretParams(out_of_bounds_reads="uninitialized")
    with (
        mock.patch.multiple(
            tpu_calls, **{name: _through_reshapes(getattr(tpu_calls, name)) for name in ("get", "store", "swap")}
        ),
        config.disable_multi_core_mode(True),  # the interpreter cannot run the launch that spreads over cores
        pltpu.force_tpu_interpret_mode(settings),
        tracing_for("v6e"),
    ):
        yield
