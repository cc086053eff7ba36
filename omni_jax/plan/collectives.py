"""The bytes that a compiled program moves between devices, read from its text."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

_INSTRUCTION = re.compile(
    r"= (?P<result>.*?) "
    r"(?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?P<start>-start)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(
    r"(?:calls|to_apply|body|condition|true_computation|false_computation)=(%[\w.\-]+)|branch_computations=\{(.*?)\}"
)


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of its results on one device
    bytes_sent: float  # by one device, over a whole step; a loop of data-dependent length counts once
    scope: str  # the names under which it was traced


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _groups(line: str, devices: int) -> Int[np.ndarray, "groups members"]:
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{.*?\}\})", line):
        return np.array(json.loads(listed[1].replace("{", "[").replace("}", "]")))
    if iota := re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", line):
        ids = np.arange(devices).reshape(_numbers(iota[2]))
        return ids.transpose(_numbers(iota[3]) if iota[3] else range(ids.ndim)).reshape(_numbers(iota[1]))
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line):
        return _mesh_groups(*named.groups())
    return np.arange(devices)[None]


def _mesh_groups(mesh: str, order: str | None, along: str) -> Int[np.ndarray, "groups members"]:
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    ids = np.arange(math.prod(sizes.values()))
    if order and (iota := re.fullmatch(r"\[(.*?)\](?:T\((.*?)\))?", order)):
        ids = ids.reshape(_numbers(iota[1]))
        ids = ids.transpose(_numbers(iota[2]) if iota[2] else range(ids.ndim))
    elif order:
        ids = np.array(_numbers(order))
    grouped = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", along)]
    ids = np.moveaxis(ids.reshape(list(sizes.values())), grouped, range(-len(grouped), 0))
    return ids.reshape(-1, math.prod(ids.shape[-len(grouped) :]))


def _collective(line: str, found: re.Match[str], mesh: Mapping[str, int], repeats: int) -> Collective:
    kind, arrays = found["kind"], _ARRAY.findall(found["result"])
    if found["start"]:  # its result is (operands, results, perhaps counters)
        arrays = [array for array in arrays if array != ("32", "")]
        arrays = arrays[len(arrays) // 2 :]
    shapes = tuple(tuple(_numbers(dimensions)) for _, dimensions in arrays)
    size = sum(int(bits or 8) / 8 * math.prod(shape) for (bits, _), shape in zip(arrays, shapes, strict=True))
    groups = _groups(line, math.prod(mesh.values()))
    coordinates = np.unravel_index(groups, tuple(mesh.values()))
    axes = tuple(axis for axis, place in zip(mesh, coordinates, strict=True) if np.ptp(place, axis=1).any())
    members = groups.shape[1]
    others = (members - 1) / members
    factor = {"all-reduce": 2 * others, "reduce-scatter": members - 1, "collective-permute": 1}.get(kind, others)
    scope = re.search(r'op_name="(.*?)"', line)
    return Collective(kind, axes, shapes, size * factor * repeats, scope[1] if scope else "")


def collectives(hlo: str, mesh: Mapping[str, int]) -> list[Collective]:
    computations = {
        "ENTRY" if found[1] else found[2]: found[3].splitlines()
        for found in re.finditer(r"^(ENTRY )?(%[\w.\-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    }

    def walk(name: str, repeats: int) -> Iterator[Collective]:
        for line in computations[name]:
            if found := _INSTRUCTION.search(line.partition(", metadata=")[0]):
                yield _collective(line, found, mesh, repeats)
            elif "-done(" not in line:
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                for single, several in _CALLED.findall(line):
                    for called in [single] if single else several.split(", "):
                        yield from walk(called, repeats * (int(trips[1]) if trips else 1))

    return list(walk("ENTRY", 1))
