"""Meshes of hardware that is not there, to compile or lower for."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from omni_jax.errors import UserError
from omni_jax.runtime import memory_share
from omni_jax.sharding import AXES, MeshShape

GIB = 2**30
GPUS_A_NODE = 8
_XLA_SHARE = 0.8


class Chip(NamedTuple):
    kind: str  # as JAX names it
    memory_bytes: int
    peak_flops: float  # dense bfloat16
    float32_flops: float
    memory_rate: float  # bytes a second
    link_rate: float  # bytes a second that a GPU sends within its node, or a TPU along one axis
    compute_capability: tuple[int, int] | None = None  # of a GPU
    cores: int = 1  # a GPU's multiprocessors, or the TensorCores of one TPU device
    shared_memory_bytes: int = 0  # a GPU's, for one block


def _tpu(kind: str, memory_bytes: int, peak_flops: float, memory_rate: float, link_rate: float, cores: int = 1) -> Chip:
    float32_flops = peak_flops / 6  # a float32 product takes six passes in bfloat16
    return Chip(kind, memory_bytes, peak_flops, float32_flops, memory_rate, link_rate, cores=cores)


# The makers' peak figures.
CHIPS = {
    "h100": Chip("NVIDIA H100 80GB HBM3", 84_942_979_072, 989e12, 67e12, 3.35e12, 450e9, (9, 0), 132, 232_448),
    "h200": Chip("NVIDIA H200", 139 * GIB, 989e12, 67e12, 4.8e12, 450e9, (9, 0), 132, 232_448),
    "b200": Chip("NVIDIA B200", 178 * GIB, 2250e12, 75e12, 7.7e12, 900e9, (10, 0), 148, 232_448),
    "a100": Chip("NVIDIA A100-SXM4-80GB", 79 * GIB, 312e12, 19.5e12, 2.04e12, 300e9, (8, 0), 108, 166_912),
    "a100_40gb": Chip("NVIDIA A100-SXM4-40GB", 39 * GIB, 312e12, 19.5e12, 1.555e12, 300e9, (8, 0), 108, 166_912),
    "l4": Chip("NVIDIA L4", 22 * GIB, 121e12, 30e12, 0.3e12, 32e9, (8, 9), 58, 101_376),
    # A T4 multiplies bfloat16 in float32.
    "t4": Chip("Tesla T4", 29 * GIB // 2, 8.1e12, 8.1e12, 0.32e12, 16e9, (7, 5), 40, 65_536),
    "v4": _tpu("TPU v4", 32 * GIB, 275e12, 1.2e12, 90e9, cores=2),
    "v5e": _tpu("TPU v5 lite", 16 * 10**9, 197e12, 0.82e12, 90e9),
    "v5p": _tpu("TPU v5", 95 * GIB, 459e12, 2.765e12, 180e9, cores=2),
    "v6e": _tpu("TPU v6 lite", 32 * 10**9, 918e12, 1.64e12, 180e9),
    "tpu7x": _tpu("TPU7x", 95 * GIB, 1153e12, 3.7e12, 90e9),  # each of a chip's two cores is a device
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.kind == device_kind), None)


def peak_flops(mesh: Mesh) -> float | None:
    """Of all the mesh's devices, if their chip is known."""
    chip = chip_of(mesh.devices.flat[0].device_kind)
    return chip.peak_flops * mesh.size if chip else None


@dataclass(frozen=True)
class Hardware:
    chip: Chip
    devices: int

    @classmethod
    def named(cls, name: str) -> Self:
        """`h100-16` is 16 GPUs and `v6e-256` is 256 chips. As on Google Cloud, `v5p-128` counts cores: 64 chips."""
        match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower())
        if not match or match[1] not in CHIPS:
            raise UserError(f"Unknown hardware {name!r}. Write CHIP-COUNT, with CHIP one of {', '.join(CHIPS)}.")
        chip, count = CHIPS[match[1]], int(match[2])
        return cls(chip, count if chip.compute_capability else max(1, count // chip.cores))

    @property
    def platform(self) -> str:
        return "cuda" if self.chip.compute_capability else "tpu"


def _absent_gpus(hardware: Hardware) -> list[jax.Device]:
    chip = hardware.chip
    assert chip.compute_capability
    major, minor = chip.compute_capability
    # XLA schedules for the allocator's share of a real device, but for a fixed share of an absent one.
    described_bytes = int(chip.memory_bytes * memory_share(chip.kind, hardware.devices) / _XLA_SHARE)
    # Rates only steer XLA's cost model, so an H100's serve for all.
    description = f"""gpu_device_info {{
        threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
        core_count: {chip.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: {chip.shared_memory_bytes}
        shared_memory_per_core: {chip.shared_memory_bytes + 1024}
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: {described_bytes}
        driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
        cuda_compute_capability {{
            major: {major} minor: {minor} {"feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""}
        }}
    }} platform_name: "CUDA" device_description_str: "{chip.kind}" """
    topology = f"{-(-hardware.devices // GPUS_A_NODE)}x1x{min(hardware.devices, GPUS_A_NODE)}"
    try:
        described = topologies.get_topology_desc(platform="cuda", target_config=description, topology=topology)
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f'Compiling for a GPU needs its compiler: pip install "jax[cuda13]=={jax.__version__}". ({error})'
        ) from None
    return described.devices[: hardware.devices]


@contextlib.contextmanager
def absent_mesh(name: str, shape: MeshShape = MeshShape()) -> Iterator[Mesh]:  # noqa: B008 (frozen)
    """Trace inside this, then lower with `lowering_platforms=(Hardware.named(name).platform,)`.

    For a GPU the result also compiles. A TPU's compiler comes only with a TPU's runtime.
    """
    hardware = Hardware.named(name)
    sizes = shape.sizes(hardware.devices)
    if math.prod(sizes) != hardware.devices:
        raise UserError(
            f"The mesh {'x'.join(map(str, sizes))} takes {math.prod(sizes)} devices, but {name} has {hardware.devices}."
        )
    explicit = (AxisType.Explicit,) * len(AXES)
    with jax.set_mesh(None):
        if hardware.platform == "tpu":
            device = AbstractDevice(hardware.chip.kind, hardware.chip.cores, "tpu")
            abstract = AbstractMesh(sizes, AXES, explicit, abstract_device=device)
            with jax.sharding.use_abstract_mesh(abstract):
                yield cast(Mesh, abstract)  # it serves for shardings, which is all that a lowering needs
        else:
            devices = _absent_gpus(hardware)
            mesh = Mesh(np.reshape(devices, sizes), AXES, axis_types=explicit)
            # tokamax reads the default device.
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(devices[0]):
                yield mesh
