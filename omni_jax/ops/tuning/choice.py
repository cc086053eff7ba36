"""Decides each op's kernel: the user's, else the resumed run's, else the cached one, else the fastest."""

import logging
import time
from collections.abc import Sequence

from omni_jax.config import OmniConfig
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest, can_serve, candidates, choose_kernels
from omni_jax.ops.tuning.cases import Case
from omni_jax.ops.tuning.hosts import first_named, worst_trials
from omni_jax.ops.tuning.shares import cases_for
from omni_jax.ops.tuning.store import Choice, choice_file, read_choice, write_choice
from omni_jax.ops.tuning.trials import Clock, Trial, report_fault, run_trials
from omni_jax.ops.workload import Workload

log = logging.getLogger(__name__)

_CLEAR_GAIN = 0.97  # a smaller gain may be noise, and the earlier candidate is the one that `plan` sized


def tuned_kernels(
    config: OmniConfig,
    dtype: str,
    request: KernelRequest,
    workload: Workload,
    resumed: Kernels | None = None,
    clock: Clock = time.perf_counter,
) -> Kernels:
    """For the current mesh. Every host must call this, and all get the same kernels, each checked on every host."""
    chosen = {}
    for op, untimed in vars(choose_kernels(config, dtype, request)).items():
        asked, earlier = getattr(request, op), getattr(resumed, op) if resumed else None
        if earlier and not asked and not can_serve(op, earlier, config, dtype):
            log.warning("The run used %s for %s, which cannot serve now. Rounding will differ.", earlier, op)
            earlier = None
        if untimed == "xla" and (asked or earlier in (None, "xla")):
            chosen[op] = "xla"  # it is the measure of the others, and needs no check
        else:
            cases = cases_for(op, config, dtype, workload)
            chosen[op] = _choose(op, asked or first_named(earlier), candidates(op, config, dtype), cases, clock)
        if earlier and chosen[op] != earlier:
            log.warning("The run used %s for %s, and goes on with %s. Rounding will differ.", earlier, op, chosen[op])
    return Kernels(**chosen)


def _choose(op: str, wanted: str | None, options: Sequence[str], cases: Sequence[Case], clock: Clock) -> str:
    faults: dict[str, str] = {}

    def passing(kernels: Sequence[str], clock: Clock | None = None) -> dict[str, Trial]:
        if list(kernels) == ["xla"]:
            return {"xla": Trial()}
        here = run_trials(op, kernels, cases, clock)
        trials = worst_trials(here)
        for kernel, trial in trials.items():
            if trial.fault:
                faults[kernel] = trial.fault
                if not here[kernel].fault:
                    report_fault(op, kernel, trial.fault)
        return {kernel: trial for kernel, trial in trials.items() if not trial.fault}

    if wanted and passing([wanted]):
        return wanted

    file = choice_file(op, options, cases)
    own = read_choice(file, options)
    cached = first_named(own.kernel if own else None)
    if cached and cached not in faults and passing([cached]):
        for kernel, fault in own.faults.items() if own else ():
            log.warning("KERNEL CHECK FAILED before: %s for %s, as %s. Delete %s to retry.", kernel, op, fault, file)
        return cached

    log.info("Checking and timing the kernels for %s. The choice is kept for later starts.", op)
    seconds = {
        kernel: trial.seconds for kernel, trial in passing([k for k in options if k not in faults], clock).items()
    }
    log.info("  %s", ", ".join(f"{kernel} {1e3 * time:.3g} ms" for kernel, time in seconds.items()))
    fastest = _fastest(seconds)
    if "xla" not in faults:  # or the trouble is the machine's, and the other faults prove nothing
        write_choice(file, Choice(fastest, faults))
    return fastest


def _fastest(seconds: dict[str, float]) -> str:
    """The first that no other clearly beats."""
    return next((kernel for kernel, taken in seconds.items() if _CLEAR_GAIN * taken <= min(seconds.values())), "xla")
