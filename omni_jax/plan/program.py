"""A compiled program, read from its text."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from omni_jax.ops.costs import noted

ENTRY = "ENTRY"
_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_LONGEST_ATTRIBUTES = 100_000  # what follows is a kernel's code


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    bytes: int


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


@dataclass(frozen=True)
class Instruction:
    name: str
    results: tuple[Shape, ...]
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        """Each is NAME, or NAME#I for one result of several."""
        return re.findall(r"%([\w.\-#]+)", self.arguments)

    @property
    def bytes(self) -> int:
        return sum(result.bytes for result in self.results)

    @property
    def scope(self) -> str:
        """The names under which it was traced."""
        found = re.search(r'op_name="(.*?)"', self.attributes)
        return found[1] if found else ""

    @property
    def callees(self) -> list[str]:
        """A fusion's or a call's computation, a loop's body, or a conditional's branches."""
        lists = re.findall(r"\b(?:calls|to_apply|body|\w+_computations?)=(\{.*?\}|%[\w.\-]+)", self.attributes)
        return re.findall(r"%([\w.\-]+)", " ".join(lists))

    @property
    def fixed_turns(self) -> int | None:
        """Of a loop, unless its length depends on the data."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else None

    @property
    def turns(self) -> int:
        """How often it runs its callee: for a loop that the data decides, as noted where it was traced."""
        if self.opcode != "while":
            return 1
        own_scope = self.scope.rpartition("while/body")[2]  # an outer loop's note is not this one's
        return next(turns for turns in (self.fixed_turns, noted("turns", own_scope), 1) if turns is not None)


class Computation(dict[str, Instruction]):
    """By name, in the order in which they run."""

    def shapes(self, operand: str) -> tuple[Shape, ...]:
        name, _, index = operand.partition("#")
        return (self[name].results[int(index)],) if index else self[name].results

    def inputs(self, instruction: Instruction) -> list[Shape]:
        return [shape for operand in instruction.operands for shape in self.shapes(operand)]

    def users(self, name: str) -> Iterator[tuple[Instruction, str]]:
        """Each with its own name for the array, looking through changes of shape."""
        for user in self.values():
            if name in user.operands:
                through = list(self.users(user.name)) if user.opcode == "bitcast" else []
                yield from through or [(user, name)]


type Program = dict[str, Computation]


def _shapes(text: str) -> Iterator[Shape]:
    for dtype, bits, dimensions in _ARRAY.findall(text):
        sizes = tuple(numbers(dimensions))
        yield Shape(dtype, sizes, int(bits or 8) * math.prod(sizes) // 8)


def read_program(text: str) -> Program:
    program: Program = {}
    current = Computation()
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = program[ENTRY if header[1] else header[2]] = Computation()
        elif found := _INSTRUCTION.match(line):
            name, results, opcode, arguments, attributes = found.groups()
            current[name] = Instruction(name, (*_shapes(results),), opcode, arguments, attributes[:_LONGEST_ATTRIBUTES])
    return program
