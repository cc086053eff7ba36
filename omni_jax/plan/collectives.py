"""The bytes that a compiled program moves between devices."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from omni_jax.hardware import GPUS_A_NODE
from omni_jax.plan.program import ENTRY, Instruction, Program, numbers
from omni_jax.sharding import EVERY_AXIS

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of its results on one device
    bytes_sent: float  # by one device
    bytes_to_other_nodes: float  # of those
    scope: str  # the names under which it was traced


def _groups(line: str, devices: int) -> Int[np.ndarray, "groups members"]:
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{.*?\}\})", line):
        return np.array(json.loads(listed[1].replace("{", "[").replace("}", "]")))
    if iota := re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", line):
        ids = np.arange(devices).reshape(numbers(iota[2]))
        return ids.transpose(numbers(iota[3]) if iota[3] else range(ids.ndim)).reshape(numbers(iota[1]))
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line):
        return _mesh_groups(*named.groups())
    return np.arange(devices)[None]


def _mesh_groups(mesh: str, order: str | None, along: str) -> Int[np.ndarray, "groups members"]:
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    ids = np.arange(math.prod(sizes.values()))
    if order and (iota := re.fullmatch(r"\[(.*?)\](?:T\((.*?)\))?", order)):
        ids = ids.reshape(numbers(iota[1]))
        ids = ids.transpose(numbers(iota[2]) if iota[2] else range(ids.ndim))
    elif order:
        ids = np.array(numbers(order))
    grouped = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", along)]
    ids = np.moveaxis(ids.reshape(list(sizes.values())), grouped, range(-len(grouped), 0))
    return ids.reshape(-1, math.prod(ids.shape[-len(grouped) :]))


def _nodes(group: Int[np.ndarray, " members"], mesh: Mapping[str, int]) -> int:
    """How many nodes a group spans. Devices are numbered in the mesh's order, and lie in that of EVERY_AXIS."""
    place = dict(zip(mesh, np.unravel_index(group, tuple(mesh.values())), strict=True))
    physical = np.ravel_multi_index([place[axis] for axis in EVERY_AXIS], [mesh[axis] for axis in EVERY_AXIS])
    return len(set(np.atleast_1d(physical // GPUS_A_NODE)))


def collective_of(instruction: Instruction, mesh: Mapping[str, int]) -> Collective | None:
    kind, results = instruction.opcode.removesuffix("-start"), instruction.results
    if kind not in _KINDS:
        return None
    if instruction.opcode != kind:  # its start yields (operands, results, perhaps counters)
        results = tuple(result for result in results if result.sizes)
        results = results[len(results) // 2 :]
    groups = _groups(instruction.attributes, math.prod(mesh.values()))
    coordinates = np.unravel_index(groups, tuple(mesh.values()))
    axes = tuple(axis for axis, place in zip(mesh, coordinates, strict=True) if np.ptp(place, axis=1).any())

    members, nodes = groups.shape[1], max(_nodes(group, mesh) for group in groups)
    size = sum(result.bytes for result in results)
    if kind == "collective-permute":
        sent, to_other_nodes = float(size), float(size * (nodes > 1))
    else:
        whole = size * {"all-reduce": 2, "reduce-scatter": members}.get(kind, 1)
        sent, to_other_nodes = whole * (1 - 1 / members), whole * (1 - 1 / nodes)
        if kind != "all-to-all":  # what a node sends is the same for all its members, so they share the sending
            to_other_nodes /= members / nodes
    return Collective(kind, axes, tuple(result.sizes for result in results), sent, to_other_nodes, instruction.scope)


def collectives(program: Program, mesh: Mapping[str, int], name: str = ENTRY) -> Iterator[Collective]:
    """Each as often as it runs."""
    for instruction in program[name].values():
        if collective := collective_of(instruction, mesh):
            yield collective
        elif instruction.opcode in ("while", "call", "conditional", "async-start"):
            for callee in instruction.callees:
                yield from list(collectives(program, mesh, callee)) * instruction.turns
