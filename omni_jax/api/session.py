"""What every command that runs the model sets up: hosts, devices, the mesh and the kernels."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
from etils import epath
from jax.sharding import Mesh

from omni_jax.cache import cache_folder
from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.inputs.processor import Processor
from omni_jax.model.layers import Execution, Recompute
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, choose_kernels
from omni_jax.ops.tuning import tuned_kernels
from omni_jax.ops.workload import Workload
from omni_jax.runtime import attached_accelerators, set_compiler_flags, set_memory_share
from omni_jax.sharding import MeshShape, make_mesh, on_cpu
from omni_jax.weights.run import RECORD, RunRecord, latest_step
from omni_jax.weights.source import Source

log = logging.getLogger(__name__)

USUAL_ROW = 4096  # tokens


@dataclass(frozen=True)
class Hosts:
    """Several processes as one job. Every process runs the same command."""

    detect: bool = False
    """Ask the TPU pod or Slurm for the three settings below."""
    coordinator: str | None = None
    """HOST:PORT of process 0."""
    count: int = 1
    index: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count or (self.count > 1 and not self.coordinator):
            raise UserError("Several hosts need --hosts.coordinator, and a --hosts.index below --hosts.count.")


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    model: str | None = None
    """A checkpoint's folder, a Hub id, or a run's output folder."""
    video_pruning: float = 0.0
    """The share of each video's tokens to drop: those most like the frames before (EVS)."""
    video_sound: bool = False
    """Also hear each video's own sound track."""

    def source(self, *, weights: bool = True) -> Source:
        if not 0 <= self.video_pruning < 1:
            raise UserError(f"--video_pruning is {self.video_pruning}; it must be at least 0 and below 1.")
        source = Source.open(required(self.model, "model"), weights=weights)
        if self.video_sound and not source.config.audio:
            raise UserError(f"--video_sound needs an audio tower, which {self.model} does not have.")
        return replace(
            source, config=replace(source.config, video_pruning=self.video_pruning, video_sound=self.video_sound)
        )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(SourceSettings):
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of activations and matmuls. By default bfloat16 on accelerators and float32 on the CPU."""
    mesh: MeshShape = field(default_factory=MeshShape)
    kernels: KernelRequest = field(default_factory=KernelRequest)
    hosts: Hosts = field(default_factory=Hosts)
    compile_cache: str | None = None
    """Where compiled programs persist: a folder or a gs:// path. By default omni_jax/xla in the user's cache, or
    OUTPUT/xla when several hosts train."""
    compiler_flags: bool = True
    """Add the flags that suit the chip to XLA_FLAGS or LIBTPU_INIT_ARGS. Those that are already there stay."""

    def default_compile_cache(self) -> str:
        return str(cache_folder("xla"))

    def workload(self, source: Source) -> Workload:
        """What the kernels are chosen for."""
        return Workload(rows=1, tokens=USUAL_ROW)

    def run_folder(self) -> epath.Path | None:
        """Of the run that this job starts or resumes."""
        return None


@dataclass(frozen=True)
class Session:
    source: Source
    processor: Processor
    mesh: Mesh
    execution: Execution

    @property
    def config(self) -> OmniConfig:
        return self.source.config

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the mesh and the precision current. A generator must not yield inside this."""
        with jax.set_mesh(self.mesh), self.execution.precision():
            yield


def required[T](value: T | None, flag: str) -> T:
    if value is None:
        raise UserError(f"--{flag} is required.")
    return value


def _configure_runtime(settings: ModelSettings, environment: MutableMapping[str, str]) -> None:
    if not (attached := attached_accelerators()):
        return
    hosts = 2 if settings.hosts.detect else settings.hosts.count  # only whether there are several devices matters
    devices = math.prod(settings.mesh.sizes(attached.devices * hosts))
    set_memory_share(attached.kind, devices, environment)
    if settings.compiler_flags:
        set_compiler_flags(attached.kind, devices, environment)


def _start_jax(settings: ModelSettings) -> None:
    hosts = settings.hosts
    _configure_runtime(settings, os.environ)
    # This setting acts only on the CPU, and JAX refuses it once it has started, as in a notebook.
    with contextlib.suppress(RuntimeError):
        if (devices := math.prod(settings.mesh.sizes(1)) // hosts.count) > max(1, jax.config.jax_num_cpu_devices):
            jax.config.update("jax_num_cpu_devices", devices)
    if (hosts.detect or hosts.count > 1) and not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM outside the loop
        if hosts.detect:
            jax.distributed.initialize()
        else:
            jax.distributed.initialize(
                hosts.coordinator, hosts.count, hosts.index, cluster_detection_method="deactivate"
            )
    if settings.compile_cache or not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", settings.compile_cache or settings.default_compile_cache())


def choose_execution(settings: ModelSettings, config: OmniConfig, recompute: Recompute) -> Execution:
    """For the current mesh, which may be of absent hardware. The kernels are the best guess, not yet checked."""
    groups, tensor = config.language.mamba.groups, settings.mesh.tensor
    if groups % tensor:
        raise UserError(f"--mesh.tensor {tensor} does not divide the model's {groups} Mamba groups.")
    dtype = settings.dtype or ("float32" if on_cpu() else "bfloat16")
    return Execution(dtype, choose_kernels(config, dtype, settings.kernels), recompute)


def _resumed_kernels(folder: epath.Path | None, device_kind: str) -> Kernels | None:
    if folder is None or not (folder / RECORD).exists() or latest_step(folder) is None:
        return None
    record = RunRecord.read(folder)
    if record.kernels and record.device_kind != device_kind:
        log.warning(
            "%s ran on %s. Its kernels are chosen again for %s, so rounding will differ.",
            folder,
            record.device_kind,
            device_kind,
        )
        return None
    return record.kernels


@contextlib.contextmanager
def open_session(
    settings: ModelSettings, recompute: Recompute = "all", *, thinking: bool | None = None
) -> Iterator[Session]:
    """Inside, the mesh is current. No weight is read yet."""
    _start_jax(settings)
    source = settings.source()
    mesh = make_mesh(settings.mesh)
    kind, sizes = mesh.devices.flat[0].device_kind, "x".join(map(str, mesh.axis_sizes))
    with jax.set_mesh(mesh):
        execution = choose_execution(settings, source.config, recompute)
        resumed = _resumed_kernels(settings.run_folder(), kind)
        with execution.precision():
            kernels = tuned_kernels(
                source.config, execution.dtype, settings.kernels, settings.workload(source), resumed
            )
    execution = replace(execution, kernels=kernels)
    log.info("Mesh %s of %s, in %s. Kernels: %s.", sizes, kind, execution.dtype, execution.kernels)
    session = Session(source, Processor(source.folder, source.config, thinking=thinking), mesh, execution)
    with session.active():
        yield session
