"""Our process. It checks each case and only then times it, and sweeps until it is stopped."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator.programs import Arrays, Programs
from benchmarks.accelerator.protocol import ROUTER_BIAS, Case, Job, Record, median_seconds, sample_places
from benchmarks.accelerator.sweep import applied
from omni_jax.config import OmniConfig
from omni_jax.model.layers import Execution
from omni_jax.model.omni import Omni
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, choose_kernels, verified
from omni_jax.sharding import MeshShape, make_mesh

type Values = dict[str, list[float]]

# Of each result's norm. Rounding to bfloat16 adds up over layers. Unrelated results give 1.4.
_TOLERANCES = {"scan": 0.05, "experts": 0.03, "attention": 0.03, "unit": 0.15, "decode": 0.05}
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
    return {name: array.tolist() for name, array in _samples(form.work(kind, inputs)()).items()}


def _time(form: Programs, kind: str, inputs: Arrays) -> float:
    biases = {name: array * 0 for name, array in inputs.items() if name.endswith(ROUTER_BIAS)}
    return _seconds(form.work(kind, inputs | biases))


def check(record: Record, kind: str, values: Values, references: dict[str, Values]) -> None:
    norm, record["errors"] = np.linalg.norm, {}
    for source, expected in references.items():
        errors = {name: norm(np.subtract(values[name], expected[name])) / norm(expected[name]) for name in values}
        record["errors"][source] = float(np.max(list(errors.values())))
        if wrong := [name for name, error in errors.items() if not error <= _TOLERANCES[kind]]:
            raise ValueError(f"the values differ from those of {source} in {', '.join(wrong)}")


def _measure(job: Job, case: Case, ours: Programs, xla: Programs, record: Record) -> Values:
    inputs = _inputs(case)
    references = {
        peer["setting"]: peer["values"] for peer in job.read() if peer["case"] == case.name and "values" in peer
    }
    # A whole model takes long to compile, so a peer's values spare its XLA form.
    if not references or case.kind not in ("unit", "decode"):
        with job.recording("peer" if job.platform == "tpu" else "xla", case.name, "XLA") as baseline:
            references["XLA"] = _values(xla, case.kind, inputs)
            baseline["seconds"] = _time(xla, case.kind, inputs)
    if not references:
        raise ValueError("there is nothing to check the values against")
    values = _values(ours, case.kind, inputs)
    check(record, case.kind, values, references)
    record["seconds"] = _time(ours, case.kind, inputs)
    return values


def _copy_bandwidth(size: int) -> float:
    """Bytes read and written a second."""
    work = partial(jax.jit(jnp.negative), _repeat(np.arange(1021, dtype=np.float32), (size // 4,)))
    work().block_until_ready()
    return 2 * size / _seconds(work)


def run(job: Job) -> None:
    config = OmniConfig.from_json(job.config, {})
    # On a CPU the recurrence stands in for a kernel, so that the check has two forms to compare.
    chosen = choose_kernels(config, "bfloat16", KernelRequest(scan="recurrence" if job.small else None))
    kernels = verified(chosen, config, "bfloat16")
    recompute = "selective" if job.platform == "tpu" else "none"  # most TPUs have under half an H100's memory
    ours, xla = (Programs(Omni(config, Execution("bfloat16", form, recompute))) for form in (kernels, Kernels()))
    with job.recording("device", jax.devices()[0].device_kind, f"{kernels}; recompute {recompute}") as record:
        record["bytes_a_second"] = _copy_bandwidth(2**20 if job.small else 2**29)
        if kernels != chosen:
            raise ValueError(f"a kernel failed its check, and XLA took its place. The choice was: {chosen}")
    checked = {}
    for case in job.cases:
        with job.recording("ours", case.name) as record:
            checked.setdefault(case.kind, (case, _measure(job, case, ours, xla, record)))
    for setting in (setting for setting in job.sweep if setting.kind in checked):
        case, expected = checked[setting.kind]
        label = f"{' '.join(filter(None, setting[1:4]))} = {setting.value}"
        with job.recording("sweep", case.name, label) as record, applied(setting):
            inputs = _inputs(case)
            check(record, case.kind, _values(ours, case.kind, inputs), {"the default": expected})
            record["seconds"] = _time(ours, case.kind, inputs)


if __name__ == "__main__":
    job = Job.given()
    if not job.small and jax.default_backend() != job.platform:
        sys.exit(f"JAX finds no {job.platform.upper()}. With --small, the benchmark rehearses on the CPU.")
    with jax.set_mesh(make_mesh(MeshShape(1), jax.local_devices()[:1])):
        run(job)
