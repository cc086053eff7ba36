"""Size and time a training job for hardware that is not there."""

import collections
import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from omni_jax.api.rl import RlSettings
from omni_jax.api.session import choose_execution, required
from omni_jax.api.train import TrainSettings
from omni_jax.batch import Batch, Bucket
from omni_jax.data.buckets import largest_bucket
from omni_jax.data.collate import placed_batch_shapes
from omni_jax.hardware import GIB, Hardware, absent_mesh
from omni_jax.ops.kernels import Kernels
from omni_jax.plan.collectives import collectives
from omni_jax.plan.memory import WORKING, advice, estimated_working_bytes, resident_bytes, sampler_bytes
from omni_jax.plan.program import read_program
from omni_jax.plan.timing import Timing, time_program
from omni_jax.plan.uncompiled import time_from_sizes
from omni_jax.runtime import compiler_options, memory_share
from omni_jax.sharding import filled_rows
from omni_jax.train.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _PlanFlags:
    hardware: str | None = None
    """CHIP-COUNT, such as h100-16, a100_40gb-1, v5p-128 or v6e-256."""
    output: str | None = None
    """A .json file for the plan; or a folder, such as the run's, for plan.json."""


@dataclass(frozen=True, kw_only=True)
class PlanSettings(_PlanFlags, TrainSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class RlPlanSettings(_PlanFlags, RlSettings):
    """For a job with a reward."""


@dataclass(frozen=True)
class Plan:
    hardware: str
    mesh: dict[str, int]
    method: Literal["compiled", "estimated"]
    peak_bytes_per_device: int
    capacity_bytes_per_device: int
    fits: bool
    memory: dict[str, int]
    collective_bytes_per_device: dict[str, int] | None  # a step; known only from a compiler
    estimated_step_seconds: float  # from stated rates, at even routing, for full rows that are supervised throughout
    estimated_tokens_per_second: float  # of all devices
    seconds: dict[str, float]  # by part
    host_waits: int  # a step
    overhead_bytes_per_device: int  # read and written in a step by what is neither a matmul, a kernel nor a collective
    kernels: Kernels
    buckets: tuple[Bucket, ...]  # the last is the one that was sized
    advice: list[str]

    def __str__(self) -> str:
        def table(title: str, sizes: dict[str, int]) -> list[str]:
            return ["", title, *(f"  {name:<48}{size / GIB:>10.3f} GiB" for name, size in sizes.items())]

        totals = {"peak": self.peak_bytes_per_device, "usable": self.capacity_bytes_per_device}
        lines = [f"{self.hardware}, mesh {' x '.join(f'{axis} {size}' for axis, size in self.mesh.items())}"]
        lines += [f"Kernels: {self.kernels}", "Buckets, the largest last:", *(f"  {bucket}" for bucket in self.buckets)]
        lines += table(f"Memory a device ({self.method})", self.memory | totals)
        if self.collective_bytes_per_device:
            lines += table("Sent by a device in a step", self.collective_bytes_per_device)
        lines += [
            "",
            "Time of a step at even routing, without any sampling (estimated from stated rates, not measured)",
        ]
        times = self.seconds | {"step": self.estimated_step_seconds}
        lines += [f"  {part:<48}{1000 * seconds:>10.1f} ms" for part, seconds in times.items()]
        rate, devices = self.estimated_tokens_per_second, math.prod(self.mesh.values())
        lines += [
            f"  {rate:,.0f} tokens a second, or {rate / devices:,.0f} a device; {self.host_waits:,} waits for the host"
        ]
        verdict = "It fits." if self.fits else "It does not fit. Change one of these:"
        return "\n".join([*lines, "", verdict, *(f"  {change}" for change in self.advice)])


@dataclass(frozen=True)
class LoweredStep:
    """The very step that training would run, for its largest bucket."""

    program: jax.stages.Lowered
    trainer: Trainer
    batch: Batch
    resident_bytes: dict[str, int]
    buckets: tuple[Bucket, ...]
    mesh: dict[str, int]
    timing_from_sizes: Timing


def lower_step(settings: PlanSettings | RlPlanSettings) -> LoweredStep:
    name = required(settings.hardware, "hardware")
    source = settings.source(weights=False)
    config = source.config
    if settings.data:
        processor = settings.processor(source, for_prompts=isinstance(settings, RlSettings))
        buckets = settings.planner(settings.dataset(processor), settings.seed).buckets
    else:
        buckets = (largest_bucket(config, settings.limits(config)),)
    value_names: tuple[str, ...] = ()
    if isinstance(settings, RlSettings):  # its planner sees only the prompts
        buckets = (dataclasses.replace(buckets[-1], tokens=settings.limits(config).tokens),)
        value_names = settings.grpo.value_names
    with absent_mesh(name, settings.mesh) as mesh:
        execution = choose_execution(settings, config, settings.recompute)
        model = source.build(execution, settings.adapters(source))
        trainer = Trainer.abstract(source, model, mesh, settings.step(), settings.frozen_parts(buckets))
        rows = filled_rows(settings.batch_size, mesh, settings.accumulation)
        batch = placed_batch_shapes(config, rows, buckets[-1], mesh)
        a_value = jax.ShapeDtypeStruct(batch.extent, jnp.float32, sharding=batch.token_ids.sharding)
        values: Any = dict.fromkeys(value_names, a_value)
        batch = dataclasses.replace(batch, values=values)
        memory = resident_bytes(trainer, batch)
        if isinstance(settings, RlSettings):
            memory |= sampler_bytes(
                trainer, min(settings.slots, settings.batch_size), buckets[-1].tokens, bool(settings.grpo.kl_weight)
            )
        with execution.precision():
            traced = trainer.trace(batch)
            program = traced.lower(lowering_platforms=(Hardware.named(name).platform,))
        timing = time_from_sizes(trainer, batch, buckets[-1], Hardware.named(name).chip)
    return LoweredStep(program, trainer, batch, memory, buckets, dict(mesh.shape), timing)


def plan_job(settings: PlanSettings | RlPlanSettings) -> Plan:
    """Compile the training step for the named GPUs, or lower it for the named TPUs, and report what it needs."""
    step = lower_step(settings)
    name = required(settings.hardware, "hardware")
    hardware, memory, traffic = Hardware.named(name), dict(step.resident_bytes), None
    chip, timing = hardware.chip, step.timing_from_sizes
    if hardware.platform == "cuda":
        log.info("Compiling for %s. At the released size this takes minutes.", name)
        options = compiler_options(chip.kind, hardware.devices) if settings.compiler_flags else {}
        compiled = step.program.compile(compiler_options=dict(options))
        analysis = compiled.memory_analysis()
        assert analysis
        # What XLA allocates, which gaps between buffers make a little more than what is live at once.
        results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
        memory[WORKING] = analysis.temp_size_in_bytes + results
        program = read_program(compiled.as_text() or "")
        timing = time_program(program, step.mesh, chip)
        sent: dict[str, int] = collections.Counter()
        for collective in collectives(program, step.mesh):
            sent[f"{collective.kind} along {', '.join(collective.axes)}"] += round(collective.bytes_sent)
        traffic = dict(sorted(sent.items()))
    else:
        memory[WORKING] = estimated_working_bytes(step.trainer, step.batch)
    peak, capacity = sum(memory.values()), int(memory_share(chip.kind, hardware.devices) * chip.memory_bytes)
    return Plan(
        hardware=name,
        mesh=step.mesh,
        method="estimated" if traffic is None else "compiled",
        peak_bytes_per_device=peak,
        capacity_bytes_per_device=capacity,
        fits=peak <= capacity,
        memory=memory,
        collective_bytes_per_device=traffic,
        estimated_step_seconds=timing.total_seconds,
        estimated_tokens_per_second=settings.batch_size * step.buckets[-1].tokens / timing.total_seconds,
        seconds=dict(sorted(timing.seconds.items(), key=lambda item: -item[1])),
        host_waits=timing.host_waits,
        overhead_bytes_per_device=timing.overhead_bytes,
        kernels=step.trainer.frozen.execution.kernels,
        buckets=step.buckets,
        advice=advice(memory, capacity, step.trainer, step.batch),
    )
