"""Our process. It checks each case and only then times it, and sweeps until it is stopped."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator.programs import Arrays, Programs, Work
from benchmarks.accelerator.protocol import ROUTER_BIAS, Case, Job, Record, median_seconds, sample_places, with_layers
from benchmarks.accelerator.sweep import sweep
from omni_jax.config import OmniConfig
from omni_jax.hardware import Chip, chip_of
from omni_jax.model.layers import Execution
from omni_jax.model.omni import Omni
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, choose_kernels
from omni_jax.plan.timing import estimate_seconds
from omni_jax.sharding import MeshShape, make_mesh

type Values = dict[str, list[float]]
type Checked = dict[str, tuple[Case, Values]]  # the first case of each kind that passed

# Of each result's norm. Rounding to bfloat16 adds up over layers. Unrelated results give 1.4.
_TOLERANCES = {
    "scan": 0.05,
    "experts": 0.03,
    "attention": 0.03,
    "unit": 0.15,
    "decode": 0.05,
    "step": 0.05,
    "lora": 0.05,
}
_repeat = jax.jit(jnp.resize, static_argnums=1)
_seconds = partial(median_seconds, wait=jax.block_until_ready)


def _inputs(case: Case) -> Arrays:
    return {
        name: _repeat(values.astype(jnp.dtype(dtype)), shape) for name, (values, shape, dtype) in case.inputs.items()
    }


@jax.jit
def _samples(results: Arrays) -> Arrays:
    return {name: array[sample_places(array.shape)].astype(jnp.float32) for name, array in results.items()}


def _values(form: Programs, kind: str, inputs: Arrays) -> Values:
    return {name: array.tolist() for name, array in _samples(form.work(kind, inputs).run()).items()}


def _time(form: Programs, kind: str, inputs: Arrays) -> float:
    biases = {name: array * 0 for name, array in inputs.items() if name.endswith(ROUTER_BIAS)}
    return _seconds(form.work(kind, inputs | biases).run)


def check(record: Record, kind: str, values: Values, references: dict[str, Values]) -> None:
    norm, record["errors"] = np.linalg.norm, {}
    for source, expected in references.items():
        errors = {name: norm(np.subtract(values[name], expected[name])) / norm(expected[name]) for name in values}
        record["errors"][source] = float(np.max(list(errors.values())))
        if wrong := [name for name, error in errors.items() if not error <= _TOLERANCES[kind]]:
            raise ValueError(f"the values differ from those of {source} in {', '.join(wrong)}")


def _measure(job: Job, case: Case, ours: Programs, xla: Programs, checked: Checked, record: Record) -> Values:
    inputs = _inputs(case)
    references = {
        peer["setting"]: peer["values"] for peer in job.read() if peer["case"] == case.name and "values" in peer
    }
    if case.kind == "lora" and "step" in checked:  # new adapters change nothing
        references["the full step"] = checked["step"][1]
    # A whole model takes long to compile, so other values spare its XLA form.
    if not references or case.kind in ("scan", "experts", "attention"):
        with job.recording("peer" if job.platform == "tpu" else "xla", case.name, "XLA") as baseline:
            references["XLA"] = _values(xla, case.kind, inputs)
            baseline["seconds"] = _time(xla, case.kind, inputs)
    if not references:
        raise ValueError("there is nothing to check the values against")
    values = _values(ours, case.kind, inputs)
    check(record, case.kind, values, references)
    record["seconds"] = _time(ours, case.kind, inputs)
    return values


def estimated_seconds(work: Work, chip: Chip) -> float:
    """From the program that was timed, which JAX still holds."""
    return work.calls * estimate_seconds(work.lower().compile(), chip)


def _copy_bandwidth(size: int) -> float:
    """Bytes read and written a second."""
    work = partial(jax.jit(jnp.negative), _repeat(np.arange(1021, dtype=np.float32), (size // 4,)))
    work().block_until_ready()
    return 2 * size / _seconds(work)


def _sweep(job: Job, checked: Checked, kernels: Kernels, programs: Callable[[Kernels, None], Programs]) -> None:
    for kind, op, kernel in sweep(OmniConfig.from_json(job.config, {}).language, kernels):
        if kind not in checked:
            continue
        (case, expected), form = checked[kind], programs(replace(kernels, **{op: kernel}), None)
        with job.recording("sweep", case.name, f"{op} {kernel}") as record:
            inputs = _inputs(case)
            check(record, kind, _values(form, kind, inputs), {"the default": expected})
            record["seconds"] = _time(form, kind, inputs)


def run(job: Job) -> None:
    # On a CPU the recurrence stands in for a kernel, so that the check has two forms to compare.
    request = KernelRequest(scan="recurrence" if job.small else None)
    kernels = choose_kernels(OmniConfig.from_json(job.config, {}), "bfloat16", request)
    recompute = "selective" if job.platform == "tpu" else "none"  # most TPUs have under half an H100's memory

    @cache
    def programs(kernels: Kernels, pattern: str | None) -> Programs:
        config = OmniConfig.from_json(with_layers(job.config, pattern), {})
        return Programs(Omni(config, Execution("bfloat16", kernels, recompute)))

    device_kind = jax.devices()[0].device_kind
    with job.recording("device", device_kind, f"{kernels}; recompute {recompute}") as record:
        record["bytes_a_second"] = _copy_bandwidth(2**20 if job.small else 2**29)
    checked: Checked = {}
    for case in job.cases:
        ours, xla = programs(kernels, case.pattern), programs(Kernels(), case.pattern)
        with job.recording("ours", case.name) as record:
            checked.setdefault(case.kind, (case, _measure(job, case, ours, xla, checked, record)))
        if "seconds" in record and (chip := chip_of(device_kind)) and job.platform == "gpu":
            with job.recording("plan", case.name, "the estimate") as estimate:
                estimate["estimated_seconds"] = estimated_seconds(ours.work(case.kind, _inputs(case)), chip)
    _sweep(job, checked, kernels, programs)


if __name__ == "__main__":
    job = Job.given()
    if not job.small and jax.default_backend() != job.platform:
        sys.exit(f"JAX finds no {job.platform.upper()}. With --small, the benchmark rehearses on the CPU.")
    with jax.set_mesh(make_mesh(MeshShape(1), jax.local_devices()[:1])):
        run(job)
