"""What every command that runs the model sets up: hosts, devices, the mesh and the kernels."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator, MutableMapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import jax
from etils import epath
from jax.sharding import Mesh

from omni_jax.cache import cache_folder
from omni_jax.config import Json, OmniConfig, flattened, read_json
from omni_jax.errors import UserError
from omni_jax.inputs.processor import Processor
from omni_jax.inputs.template import read_template, stored_template
from omni_jax.model.layers import Execution, Recompute
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, choose_kernels
from omni_jax.ops.tuning import tuned_kernels
from omni_jax.ops.workload import Workload
from omni_jax.paths import absolute_path
from omni_jax.runtime import attached_accelerators, set_compiler_flags, set_memory_share
from omni_jax.sharding import MeshShape, make_mesh, on_cpu
from omni_jax.weights.conventions import Conventions
from omni_jax.weights.files import locate
from omni_jax.weights.run import RECORD, RunRecord, saved_steps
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
    video_fps: float | None = None
    """Frames taken from each second of a video. By default 2. A run keeps this and the next three as it was trained."""
    video_frames: int | None = None
    """The most frames taken from a video. By default 256."""
    video_spacing: Literal["even", "nearest"] | None = None
    """even, the default, takes the frames that vLLM does. nearest takes those of release 0.1.0."""
    chat_template: str | None = None
    """A Jinja file, or another model, whose chat template replaces this model's own."""

    def run_folder(self) -> epath.Path | None:
        """Of the run that this job starts or resumes."""
        return None

    def resumed_record(self) -> RunRecord | None:
        folder = self.run_folder()
        return RunRecord.read(folder) if folder and (folder / RECORD).exists() and saved_steps(folder) else None

    def source(self, *, weights: bool = True) -> Source:
        if not 0 <= self.video_pruning < 1:
            raise UserError(f"--video_pruning is {self.video_pruning}; it must be at least 0 and below 1.")
        source = Source.open(required(self.model, "model"), weights=weights)
        if self.video_sound and not source.config.audio:
            raise UserError(f"--video_sound needs an audio tower, which {self.model} does not have.")
        resumed = self.resumed_record()
        conventions = self.conventions(resumed.conventions if resumed else source.conventions)
        config = replace(
            source.config, video_pruning=self.video_pruning, video_sound=self.video_sound, frames=conventions.frames
        )
        return replace(source, config=config, conventions=conventions)

    def conventions(self, kept: Conventions) -> Conventions:
        """`kept`, with what the flags change."""
        flags = {"fps": self.video_fps, "most": self.video_frames, "spacing": self.video_spacing}
        given: Json = {name: value for name, value in flags.items() if value is not None}
        template = _named_template(self.chat_template) if self.chat_template else kept.chat_template
        return replace(kept, frames=replace(kept.frames, **given), chat_template=template)

    def processor(self, source: Source, *, for_prompts: bool = False) -> Processor:
        """Prompts are asked in the model's mode of thinking. A whole chat shows its own."""
        thinking = source.conventions.thinking if for_prompts else None
        return Processor(source.folder, source.config, thinking=thinking, template=source.conventions.chat_template)


def _named_template(name: str) -> str:
    """Of a model, only the template is read, so it may be of any architecture."""
    path = absolute_path(name)
    if path.is_file():
        text = read_json(Path(path)).get("chat_template") if path.suffix == ".json" else read_template(Path(path))
    elif (path / RECORD).exists():
        record = RunRecord.read(path)
        text = record.chat_template or _named_template(record.base)
    elif path.suffix in (".jinja", ".json", ".txt"):
        raise UserError(f"--chat_template {name}: there is no such file.")
    else:
        text = stored_template(locate(name, weights=False).folder)
    if not (text and isinstance(text, str)):
        raise UserError(f"--chat_template {name} holds no chat template.")
    return text


@dataclass(frozen=True, kw_only=True)
class ModelSettings(SourceSettings):
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of activations and matmuls. By default bfloat16 on accelerators and float32 on the CPU."""
    mesh: MeshShape = field(default_factory=MeshShape)
    kernels: KernelRequest = field(default_factory=KernelRequest)
    hosts: Hosts = field(default_factory=Hosts)
    compile_cache: str | None = None
    """Where compiled programs persist: a folder or a gs:// path. By default omni_jax/xla in the user's cache. On
    several hosts it is OUTPUT/xla for a run, and otherwise there is none."""
    compiler_flags: bool = True
    """Add the flags that suit the chip to XLA_FLAGS or LIBTPU_INIT_ARGS. Those that are already there stay."""

    def default_compile_cache(self) -> str | None:
        """Only the first host writes it. If that host alone skipped a compile, other GPU hosts would wait for good."""
        return str(cache_folder("xla")) if jax.process_count() == 1 else None

    def workload(self, source: Source) -> Workload:
        """What the kernels are chosen for."""
        return Workload(rows=1, tokens=USUAL_ROW)

    def flags(self) -> Json:
        """Every setting by its flag, as JSON holds it."""
        return flattened(json.loads(json.dumps(asdict(self), default=str)), "--")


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


def start_jax(settings: ModelSettings) -> None:
    """Call this before anything asks JAX about devices or hosts, after which it takes no settings."""
    hosts = settings.hosts
    _configure_runtime(settings, os.environ)
    # This setting acts only on the CPU, and JAX refuses it once it has started, as in a notebook.
    with contextlib.suppress(RuntimeError):
        if (devices := math.prod(settings.mesh.sizes(1)) // hosts.count) > max(1, jax.config.jax_num_cpu_devices):
            jax.config.update("jax_num_cpu_devices", devices)
    if (hosts.detect or hosts.count > 1) and not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM outside the loop
        # A program records the calls that led to it, and hosts whose programs differ even in that wait for each other
        # for ever. So none are recorded, and no host takes a program that has them from its cache.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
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


def _resumed_kernels(settings: ModelSettings, device_kind: str) -> Kernels | None:
    if not (record := settings.resumed_record()):
        return None
    if record.kernels and record.device_kind != device_kind:
        log.warning(
            "%s ran on %s. Its kernels are chosen again for %s, so rounding will differ.",
            settings.run_folder(),
            record.device_kind,
            device_kind,
        )
        return None
    return record.kernels


@contextlib.contextmanager
def open_session(
    settings: ModelSettings, recompute: Recompute = "all", *, for_prompts: bool = False
) -> Iterator[Session]:
    """Inside, the mesh is current. No weight is read yet."""
    start_jax(settings)
    source = settings.source()
    mesh = make_mesh(settings.mesh)
    kind, sizes = mesh.devices.flat[0].device_kind, "x".join(map(str, mesh.axis_sizes))
    with jax.set_mesh(mesh):
        execution = choose_execution(settings, source.config, recompute)
        resumed = _resumed_kernels(settings, kind)
        with execution.precision():
            kernels = tuned_kernels(
                source.config, execution.dtype, settings.kernels, settings.workload(source), resumed
            )
    execution = replace(execution, kernels=kernels)
    log.info("Mesh %s of %s, in %s. Kernels: %s.", sizes, kind, execution.dtype, execution.kernels)
    session = Session(source, settings.processor(source, for_prompts=for_prompts), mesh, execution)
    with session.active():
        yield session
