"""How long a compiled GPU program should take. It is an estimate from stated rates, never a measurement.

Launches run one after another in the compiler's order. Collectives run beside them, also one after another, and cost
only what a launch has to wait for them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax

from omni_jax.hardware import Chip
from omni_jax.plan.collectives import Collective, collective_of
from omni_jax.plan.launches import Launch, launch_of
from omni_jax.plan.program import ENTRY, Program, read_program
from omni_jax.plan.rates import COLLECTIVE_LATENCY, HOST_WAIT, LAUNCH_LATENCY, Rates

COLLECTIVES, WAITS = "collectives that nothing hides", "waits for the host"


@dataclass
class Timing:
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by part
    host_waits: int = 0
    overhead_bytes: int = 0  # read and written by launches that are neither a matmul, a kernel nor a collective

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def add(self, other: "Timing", times: int) -> None:
        for part, seconds in other.seconds.items():
            self.seconds[part] += times * seconds
        self.host_waits += times * other.host_waits
        self.overhead_bytes += times * other.overhead_bytes

    def wait_for_host(self, times: int) -> None:
        self.seconds[WAITS] += times * HOST_WAIT
        self.host_waits += times

    def wait_until(self, moment: float) -> None:
        self.seconds[COLLECTIVES] += max(0, moment - self.total_seconds)


def _launch_seconds(launch: Launch, rates: Rates) -> float:
    if launch.part == "scan":
        return launch.bytes / rates.scan
    by_part = {"routed matmuls": rates.grouped, "attention": rates.attention}
    flops = rates.float32 if launch.in_float32 else by_part.get(launch.part, rates.dense)
    return max(launch.flops / flops, launch.bytes / rates.memory, LAUNCH_LATENCY)


def _collective_seconds(collective: Collective, rates: Rates) -> float:
    return max(collective.bytes_sent / rates.link, collective.bytes_to_other_nodes / rates.network, COLLECTIVE_LATENCY)


def _time(program: Program, name: str, mesh: Mapping[str, int], rates: Rates) -> Timing:
    timing, computation = Timing(), program[name]
    links_free, ends = 0.0, {}  # when the last collective will end, and when each will
    for instruction in computation.values():
        starts_async = instruction.opcode.endswith("-start")
        wrapped = program[instruction.callees[0]].values() if instruction.opcode == "async-start" else [instruction]
        if found := [collective for each in wrapped if (collective := collective_of(each, mesh))]:
            seconds = sum(_collective_seconds(collective, rates) for collective in found)
            ends[instruction.name] = links_free = max(links_free, timing.total_seconds) + seconds
            if not starts_async:
                timing.wait_until(links_free)
        elif instruction.opcode.endswith("-done"):
            timing.wait_until(ends.get(instruction.operands[0], 0))
        elif instruction.opcode in ("while", "call", "async-start"):
            timing.add(_time(program, instruction.callees[0], mesh, rates), instruction.turns)
            if instruction.opcode == "while" and instruction.fixed_turns is None:
                timing.wait_for_host(instruction.turns + 1)
        elif instruction.opcode == "conditional":
            branches = (_time(program, branch, mesh, rates) for branch in instruction.callees)
            timing.add(max(branches, key=lambda branch: branch.total_seconds), 1)
            timing.wait_for_host(1)
        elif launch := launch_of(instruction, computation, program):
            timing.seconds[launch.part] += _launch_seconds(launch, rates)
            timing.overhead_bytes += int(launch.bytes) if launch.part == "other launches" else 0
    return timing


def time_program(program: Program, mesh: Mapping[str, int], chip: Chip) -> Timing:
    return _time(program, ENTRY, mesh, Rates.of(chip))


def estimate_seconds(compiled: jax.stages.Compiled, chip: Chip) -> float:
    """Of one run of any program that was compiled for GPUs."""
    meshes = (each.mesh for each in jax.tree.leaves(compiled.input_shardings) if isinstance(each, jax.NamedSharding))
    sizes = next((dict(mesh.shape) for mesh in meshes), {})
    return time_program(read_program(compiled.as_text() or ""), sizes, chip).total_seconds
