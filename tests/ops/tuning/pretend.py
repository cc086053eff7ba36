"""Scan kernels that are wrong, slow or fast on demand. They run on the CPU, and move a clock of their own."""

import contextlib
import json
import logging
import sys
from dataclasses import dataclass, field
from unittest import mock

import jax
import jax.numpy as jnp

from omni_jax.config import OmniConfig
from omni_jax.ops import selection
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest
from omni_jax.ops.tuning import cases, choice, tuned_kernels
from omni_jax.ops.workload import Workload
from omni_jax.sharding import MeshShape, make_mesh
from tests.support import CHECKPOINT

SMALL = OmniConfig.from_folder(CHECKPOINT)


@dataclass
class Pretend:
    seconds: dict[str, float]  # of each candidate, in their order
    wrong: tuple[str, ...] = ()
    crashing: tuple[str, ...] = ()
    now: float = 0.0
    ran: set[str] = field(default_factory=set)
    timed: bool = False

    def clock(self):
        self.timed = True
        return self.now

    def scan(self, x, dt, a, b, c, segment_ids, state, *, kernel, chunk_size):
        def run(value):
            self.now += self.seconds[kernel]
            self.ran.add(kernel)
            return value

        if kernel in self.crashing:
            raise RuntimeError("an illegal address")
        one = jax.pure_callback(run, jax.ShapeDtypeStruct((), jnp.float32), jnp.float32(1))
        return x * one * (1.1 if kernel in self.wrong else 1), state

    @contextlib.contextmanager
    def installed(self):
        def candidates(op, *_):
            return list(self.seconds) if op == "scan" else ["xla"]

        with contextlib.ExitStack() as stack:
            for module in (selection, choice):
                stack.enter_context(mock.patch.object(module, "candidates", candidates))
                stack.enter_context(mock.patch.object(module, "can_serve", lambda op, k, *_: k in candidates(op)))
            stack.enter_context(mock.patch.object(cases, "selective_scan", self.scan))
            yield

    def choose(self, asked=None, resumed=None, dtype="float32"):
        with self.installed():
            resumed = resumed and Kernels(scan=resumed)
            return tuned_kernels(SMALL, dtype, KernelRequest(scan=asked), Workload(1, 64), resumed, self.clock).scan


if __name__ == "__main__":  # one of two hosts, which makes a choice for each of its scenes
    coordinator, index, scenes = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    logging.disable()
    jax.distributed.initialize(coordinator, 2, index, cluster_detection_method="deactivate")
    with jax.set_mesh(make_mesh(MeshShape())):
        chosen = []
        for scene in scenes:
            with mock.patch.dict("os.environ", XDG_CACHE_HOME=scene.pop("cache")):
                chosen.append(Pretend(**scene).choose())
    print(json.dumps(chosen))
