"""What hosts tell each other while they choose. Every host must make the same calls, whatever it has found."""

import math

import numpy as np
from jax.experimental import multihost_utils

from omni_jax.ops.tuning.trials import Trial

_NAME_BYTES = 128


def first_named(kernel: str | None) -> str | None:
    """The kernel of the first host that has one."""
    own = np.frombuffer((kernel or "").encode().ljust(_NAME_BYTES), np.uint8)
    names = (name.tobytes().decode().strip() for name in multihost_utils.process_allgather(own))
    return next(filter(None, names), None)


def worst_trials(trials: dict[str, Trial]) -> dict[str, Trial]:
    """A kernel is as slow as on the slowest host, and fails if it does on any."""
    own = np.array([math.inf if trial.fault else trial.seconds for trial in trials.values()], np.float32)
    slowest = multihost_utils.process_allgather(own).max(axis=0).tolist()
    return {
        kernel: Trial(seconds, (trial.fault or "it failed on another host") if math.isinf(seconds) else None)
        for (kernel, trial), seconds in zip(trials.items(), slowest, strict=True)
    }
