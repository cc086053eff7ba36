"""What each chip's runtime is told before it starts: the compiler's flags, and how much memory JAX takes.

A run puts these in the environment, and `plan` passes the same ones to the compiler. docs/kernels.md has their sources.
"""

import ctypes
import re
from collections.abc import MutableMapping
from typing import NamedTuple

import jax
from jax._src import hardware_utils

type Options = dict[str, bool | int]

_ALONE_SHARE = 0.95  # the rest goes to the driver
_SEVERAL_GPUS_SHARE = 0.90  # NCCL's buffers and CUDA's graphs lie outside JAX's pool
_UNIFIED_SHARE = 0.75  # the host's processes live in the rest
_UNIFIED_MEMORY = re.compile(r"\b(GB10|Orin|Thor)\b")
_BEFORE_HOPPER = re.compile(r"\b(A\d+G?|L4|L40S?)\b")  # from Hopper on, XLA hides latency by default

# The VMEM that one op may take, in KiB. XLA prefetches into the rest. A v4 has nothing above the default to give.
_SCOPED_VMEM = {"TPU v5 lite": 80 * 1024, "TPU v6 lite": 80 * 1024, "TPU v5": 48 * 1024, "TPU7x": 48 * 1024}
_ASYNC_GATHERS: Options = {"xla_enable_async_all_gather": True}
_FUSED_GATHERS: Options = _ASYNC_GATHERS | {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
# A TPU7x runs its collectives on SparseCores by default, which rules out fusing them.
_TPU_OVERLAP = {
    "TPU v4": _ASYNC_GATHERS,
    "TPU v5 lite": _FUSED_GATHERS,
    "TPU v5": _FUSED_GATHERS,
    "TPU v6 lite": _FUSED_GATHERS,
}
_TPU_KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


class Attached(NamedTuple):
    """This host's accelerators."""

    kind: str  # as JAX names it
    devices: int


def _is_tpu(kind: str) -> bool:
    return kind.startswith("TPU")


def memory_share(kind: str, devices: int) -> float:
    """The share of each device's memory that a job may fill."""
    if _UNIFIED_MEMORY.search(kind):
        return _UNIFIED_SHARE
    return _SEVERAL_GPUS_SHARE if devices > 1 and not _is_tpu(kind) else _ALONE_SHARE


def compiler_options(kind: str, devices: int) -> Options:
    """Where a job departs from the compiler's defaults. An unknown chip gets none, as an unknown flag is fatal."""
    options: Options = {}
    if kind in _SCOPED_VMEM:
        options["xla_tpu_scoped_vmem_limit_kib"] = _SCOPED_VMEM[kind]
    if devices > 1:
        options |= _TPU_OVERLAP.get(kind, {})
        if _BEFORE_HOPPER.search(kind):
            options["xla_gpu_enable_latency_hiding_scheduler"] = True
    return options


def attached_accelerators() -> Attached | None:
    """Found without starting JAX, which reads its settings only once."""
    if jax.config.jax_platforms == "cpu":
        return None
    chips, version = hardware_utils.num_available_tpu_chips_and_device_id()
    if chips:
        return Attached(_TPU_KINDS.get(version.name, "TPU"), chips)
    return _attached_gpus()


def _attached_gpus() -> Attached | None:
    """Those that CUDA_VISIBLE_DEVICES leaves. The driver answers 0 for success."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, first, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.pointer(count))
        or driver.cuDeviceGet(ctypes.pointer(first), 0)
        or driver.cuDeviceGetName(name, len(name), first)
    )
    return None if failed else Attached(name.value.decode(), count.value)


def set_memory_share(kind: str, devices: int, environment: MutableMapping[str, str]) -> None:
    """Unless the user has, under either of its names."""
    if not _is_tpu(kind) and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in environment:
        environment.setdefault("XLA_CLIENT_MEM_FRACTION", str(memory_share(kind, devices)))


def set_compiler_flags(kind: str, devices: int, environment: MutableMapping[str, str]) -> None:
    """Add those that the user has not set, in either variable."""
    variable = "LIBTPU_INIT_ARGS" if _is_tpu(kind) else "XLA_FLAGS"
    given = environment.get(variable, "").strip()
    if given and not given.startswith("-"):  # XLA reads this as the name of a file of flags
        return
    users = " ".join(environment.get(name, "") for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS"))
    named = set(re.findall(r"--(?:no)?(\w+)", users))
    options = compiler_options(kind, devices)
    if added := [f"--{name}={str(value).lower()}" for name, value in options.items() if name not in named]:
        environment[variable] = " ".join([given, *added]).strip()
