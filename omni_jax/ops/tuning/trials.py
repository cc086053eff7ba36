"""Runs kernels on one of this host's devices: compares each with the XLA form, then times it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omni_jax.ops.tuning.cases import Case
from omni_jax.sharding import MeshShape, make_mesh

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


def run_trials(kernels: Sequence[str], cases: Sequence[Case], clock: Clock | None) -> dict[str, Trial]:
    """Without a clock, kernels are only checked. No other host takes part."""
    trials = {kernel: Trial() for kernel in kernels}
    with jax.set_mesh(make_mesh(MeshShape(1), jax.local_devices()[:1])):
        for case in cases:
            _run_case(case, {kernel: trial for kernel, trial in trials.items() if not trial.fault}, clock)
    return trials


def _run_case(case: Case, trials: dict[str, Trial], clock: Clock | None) -> None:
    inputs = _jit(case.inputs)()
    reference, compare = _jit(partial(case.results, "xla")), _jit(worst_error)
    expected = jax.block_until_ready(reference(*inputs))
    for kernel, trial in trials.items():
        run = partial(reference if kernel == "xla" else _jit(partial(case.results, kernel)), *inputs)
        try:
            if kernel != "xla" and (error := float(compare(run(), expected))) > TOLERANCE:
                trial.fault = f"its relative error is {error:.3g} on {case}"
            elif clock:
                trial.seconds += case.calls * _seconds(run, clock)
        except Exception as refusal:  # a compiler or driver can refuse in many ways
            trial.fault = f"it raised {type(refusal).__name__} on {case}: {str(refusal)[:500]}"


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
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
