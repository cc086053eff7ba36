import ctypes
import types

import jax
import jax.numpy as jnp
import pytest
from jax._src import hardware_utils
from jax.experimental.pallas import tpu as pltpu

from omni_jax import runtime
from omni_jax.api import session
from omni_jax.hardware import CHIPS, absent_mesh
from omni_jax.runtime import Attached, compiler_options, memory_share, set_compiler_flags, set_memory_share
from omni_jax.sharding import MeshShape
from tests.ops.accelerators import lower_for

H100, A100, V6E = (CHIPS[name].kind for name in ("h100", "a100", "v6e"))
HIDING = "xla_gpu_enable_latency_hiding_scheduler"


def test_the_memory_share_leaves_room_for_collectives_and_for_the_host():
    assert memory_share("NVIDIA GB10", 1) < memory_share(H100, 8) < memory_share(H100, 1) == memory_share(V6E, 8)
    assert memory_share("NVIDIA GB200", 1) == memory_share(H100, 1)


def test_only_several_gpus_before_hopper_need_latency_hiding_turned_on():
    assert compiler_options(A100, 8) == compiler_options(CHIPS["l4"].kind, 2) == {HIDING: True}
    assert compiler_options(A100, 1) == compiler_options(H100, 8) == compiler_options("TPU9", 8) == {}


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "tpu7x"])
def test_each_tpu_is_recognised_and_has_the_vmem_that_it_is_asked_for(chip, monkeypatch):
    found = 4, hardware_utils.TpuVersion[chip]
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: found)
    monkeypatch.setattr(runtime, "jax", types.SimpleNamespace(config=types.SimpleNamespace(jax_platforms="tpu,cpu")))
    assert runtime.attached_accelerators() == Attached(CHIPS[chip].kind, 4)
    limit = compiler_options(CHIPS[chip].kind, 4).get("xla_tpu_scoped_vmem_limit_kib", 0)
    with absent_mesh(f"{chip}-2"):
        assert 1024 * limit < pltpu.get_tpu_info().vmem_capacity_bytes


@pytest.mark.parametrize(("status", "expected"), [(0, Attached(A100, 8)), (100, None)])
def test_gpus_are_found_through_the_driver(status, expected, monkeypatch):
    driver = types.SimpleNamespace(
        cuInit=lambda _: status,
        cuDeviceGetCount=lambda count: setattr(count.contents, "value", 8),
        cuDeviceGet=lambda *_: 0,
        cuDeviceGetName=lambda name, *_: setattr(name, "value", A100.encode()),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert runtime._attached_gpus() == expected


def test_what_the_user_has_set_stays():
    mine = "--xla_tpu_scoped_vmem_limit_kib=1 --noxla_enable_async_all_gather"
    environment = {"LIBTPU_INIT_ARGS": mine}
    set_compiler_flags(V6E, 8, environment)
    flags = environment["LIBTPU_INIT_ARGS"]
    assert flags.startswith(mine) and "--xla_tpu_overlap_compute_collective_tc=true" in flags
    assert flags.count("scoped_vmem") == flags.count("xla_enable_async_all_gather") == 1

    for given in ({"XLA_FLAGS": f"--{HIDING}=false"}, {"XLA_FLAGS": "flags.txt"}):
        set_compiler_flags(A100, 8, environment := dict(given))
        assert environment == given
    for given in ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}):
        set_memory_share(A100, 8, environment := dict(given))
        assert environment == given


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"XLA_CLIENT_MEM_FRACTION": "0.9", "XLA_FLAGS": f"--{HIDING}=true"}),
        ({"compiler_flags": False}, {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
        ({"mesh": MeshShape(1)}, {"XLA_CLIENT_MEM_FRACTION": "0.95"}),
    ],
)
def test_a_session_sets_them_for_the_devices_that_it_uses(settings, expected, monkeypatch):
    monkeypatch.setattr(session, "attached_accelerators", lambda: Attached(A100, 8))
    session._configure_runtime(session.ModelSettings(**settings), environment := {})
    assert environment == expected


@pytest.mark.slow
def test_the_gpu_compiler_knows_its_options():
    lowered = lower_for("a100-2", jnp.sin, ((8,), jnp.float32))
    assert lowered.compile(compiler_options=compiler_options(A100, 2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        lowered.compile(compiler_options={"xla_gpu_no_such_option": True})
