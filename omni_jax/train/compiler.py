"""Compile programs in the background, before the steps that need them."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Self

import jax

from omni_jax.hardware import GIB

# What is set aside for each compile at the released size. XLA runs parts of a compile on several cores.
_CORES_A_COMPILE, _BYTES_A_COMPILE = 2, 24 * GIB
_unfinished: set[Future[jax.stages.Compiled]] = set()


def still_compiling() -> bool:
    """A compile cannot be stopped, and Python would wait minutes for it before exiting."""
    return any(not program.done() for program in _unfinished.copy())


def compiles_at_once(platform: str, hosts: int, cores: int, memory_bytes: int) -> int:
    # GPU hosts split each program's autotuning between them and share one table of results. Were two programs tuned
    # at once, the hosts could keep different results for a matmul that both hold, and so run different programs.
    if platform == "gpu" and hosts > 1:
        return 1
    return max(1, min(cores // _CORES_A_COMPILE, memory_bytes // _BYTES_A_COMPILE))


class Compiler:
    """It fills JAX's own cache, where a later call of the jitted function finds the program.

    Programs start in the order given. `context` makes the mesh and the precision current, as each thread has its own.
    """

    def __init__(self, platform: str, context: Callable[[], AbstractContextManager[None]]) -> None:
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        threads = compiles_at_once(platform, jax.process_count(), os.cpu_count() or 1, memory_bytes)
        self._platform, self._context = platform, context
        self._lowering = ThreadPoolExecutor(1, "lower")  # it is Python, which more threads would not speed up
        self._compiling = ThreadPoolExecutor(threads, "compile")
        self._programs: dict[Hashable, Future[jax.stages.Compiled]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in (self._compiling, self._lowering):
            pool.shutdown(wait=False, cancel_futures=True)

    def start(self, name: Hashable, trace: Callable[[], jax.stages.Traced]) -> None:
        lowered = self._lowering.submit(self._in_context, lambda: trace().lower())
        self._programs[name] = self._compiling.submit(self._in_context, lambda: lowered.result().compile())
        _unfinished.add(self._programs[name])
        self._programs[name].add_done_callback(_unfinished.discard)

    def wait_for(self, name: Hashable) -> None:
        """Raises what its compile raised. A program that was never started compiles when it is first called."""
        if name in self._programs:
            self._programs[name].result()

    def clear_devices(self) -> None:
        """Call this before the first step. A GPU's compiler times kernels on the GPU, in the memory that steps need."""
        if self._platform == "gpu":
            for name in self._programs:
                self.wait_for(name)

    def _in_context[T](self, work: Callable[[], T]) -> T:
        with self._context():
            return work()
