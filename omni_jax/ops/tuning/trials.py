"""Runs kernels on one of this host's devices: compares each with the XLA form, then times it."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omni_jax.errors import UserError
from omni_jax.ops.tuning.cases import Case
from omni_jax.sharding import MeshShape, make_mesh

log = logging.getLogger(__name__)

type Clock = Callable[[], float]

TOLERANCE = 0.03  # several roundings to bfloat16, and far below any real fault
_PIECE = 2**14  # values that are compared together: about one tile
_ROUNDS, _CALLS = 5, 3
# By default the hosts of a GPU job share their autotuning, and wait for good if one of them skips a compile.
GPU_OPTIONS = {"xla_gpu_shard_autotuning": False}


@dataclass
class Trial:
    seconds: float = 0.0
    fault: str | None = None


def worst_error(actual: Sequence[Array], expected: Sequence[Array]) -> Float[Array, ""]:
    """The largest relative error of any piece of any array. Over a whole array, one wrong tile would not show."""

    def norms(array: Array) -> Float[Array, " pieces"]:
        pieces = jnp.pad(array.ravel(), (0, -array.size % _PIECE)).reshape(-1, _PIECE)
        return jnp.linalg.norm(pieces, axis=1)

    def error(actual: Array, expected: Array) -> Float[Array, ""]:
        actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
        sizes = norms(expected)
        errors = norms(actual - expected) / jnp.maximum(sizes, sizes.mean() + 1e-30)
        return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

    return jnp.stack([error(*pair) for pair in zip(actual, expected, strict=True)]).max()


def run_trials(op: str, kernels: Sequence[str], cases: Sequence[Case], clock: Clock | None) -> dict[str, Trial]:
    """Without a clock, kernels are only checked. No other host takes part."""
    trials = {}
    with jax.set_mesh(make_mesh(MeshShape(1), jax.local_devices()[:1])):
        checks = [_Check(case) for case in cases]
        for kernel in kernels:
            # A hang or a crash leaves no later chance to name the kernel.
            log.info("Trying %s for %s.%s", kernel, op, _way_round(op, kernel))
            trial = trials[kernel] = _trial(kernel, checks, clock)
            if trial.fault:
                report_fault(op, kernel, trial.fault)
                _require_a_working_device(op, kernel)
    return trials


def report_fault(op: str, kernel: str, fault: str) -> None:
    log.warning("KERNEL CHECK FAILED: %s for %s, as %s.", kernel, op, fault)


def _way_round(op: str, kernel: str) -> str:
    return "" if kernel == "xla" else f" To avoid it, pass --kernels.{op} xla or name another kernel."


def _require_a_working_device(op: str, kernel: str) -> None:
    """After a crash in a CUDA kernel, everything else in the process fails too."""
    try:
        jax.block_until_ready(jnp.ones(1) + 1)
    except Exception as error:
        raise UserError(f"Trying {kernel} for {op} left the device unusable.{_way_round(op, kernel)}") from error


class _Check:
    """One case, with the programs that all kernels share."""

    def __init__(self, case: Case) -> None:
        self.case, self._draw, self._compare = case, _jit(case.inputs), _jit(worst_error)
        self._reference = _jit(partial(case.results, "xla"))

    def run(self, kernel: str, clock: Clock | None) -> Trial:
        """What a kernel leaves unwritten holds an earlier run's numbers, which must not be the right ones.

        So each kernel has inputs of its own, and runs before the XLA form does.
        """
        inputs = self._draw(zlib.crc32(f"{kernel} {self.case}".encode()) // 4)  # a seed, with room above it in int32
        function = self._reference if kernel == "xla" else _jit(partial(self.case.results, kernel))
        compiled = function.lower(*inputs).compile()
        _leave_nans(compiled.out_info)
        actual = jax.block_until_ready(compiled(*inputs))
        if kernel != "xla" and (error := float(self._compare(actual, self._reference(*inputs)))) > TOLERANCE:
            return Trial(fault=f"its relative error is {error:.3g} on {self.case}")
        del actual
        return Trial(self.case.calls * _seconds(partial(compiled, *inputs), clock) if clock else 0.0)


def _leave_nans(results: Sequence[jax.ShapeDtypeStruct]) -> None:
    """In the memory that the next results are likely to get. An idle expert's zeros are right for any inputs."""
    jax.block_until_ready([jnp.full(result.shape, jnp.nan, result.dtype) for result in results])


def _trial(kernel: str, checks: Sequence[_Check], clock: Clock | None) -> Trial:
    seconds = 0.0
    for check in checks:
        try:
            trial = check.run(kernel, clock)
        except Exception as refusal:  # a compiler or driver can refuse in many ways
            trial = Trial(fault=f"it raised {type(refusal).__name__} on {check.case}: {str(refusal)[:500]}")
        if trial.fault:
            return trial
        seconds += trial.seconds
    return Trial(seconds)


def _jit(function: Callable[..., Any]) -> jax.stages.Wrapped:
    return jax.jit(function, compiler_options=GPU_OPTIONS if jax.local_devices()[0].platform == "gpu" else None)


def _seconds(run: Callable[[], Any], clock: Clock) -> float:
    """Of one call, in the best round. A round's calls are queued together, which hides most of their dispatch."""

    def one_round() -> float:
        start = clock()
        for _ in range(_CALLS - 1):
            run()  # its results are dropped, to bound the memory
        jax.block_until_ready(run())
        return (clock() - start) / _CALLS

    return min(one_round() for _ in range(_ROUNDS))
