"""The work in one launch of a compiled GPU program: its arithmetic, and the bytes that it reads and writes."""

import math
import re
from typing import Literal, NamedTuple

from omni_jax.ops.costs import noted
from omni_jax.plan.program import Computation, Instruction, Program, Shape, numbers

type Part = Literal["dense matmuls", "routed matmuls", "attention", "scan", "other launches"]

_PLAIN = ("fusion", "copy", "sort", "transpose")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # these write into their first operand


class Launch(NamedTuple):
    part: Part
    bytes: float
    flops: float = 0
    in_float32: bool = False


def _bytes_moved(instruction: Instruction, around: Computation, fused: Computation) -> int:
    """An operand that is only sliced, or updated in place, counts by that part."""
    read = [sum(shape.bytes for shape in around.shapes(operand)) for operand in instruction.operands]
    written = instruction.bytes
    for parameter in (each for each in fused.values() if each.opcode == "parameter"):
        index, uses = int(parameter.arguments), list(fused.users(parameter.name))
        if uses and all(user.opcode in _READS_A_PART for user, _ in uses):
            read[index] = min(read[index], sum(user.bytes for user, _ in uses))
        elif uses and all(user.opcode in _UPDATE_OPERAND and user.operands[0] == name for user, name in uses):
            user = uses[0][0]
            (update,) = fused.shapes(user.operands[_UPDATE_OPERAND[user.opcode]])
            written += update.bytes - read[index]
            read[index] = 0
    return sum(read) + written


def _product(moved: int, product: Instruction, around: Computation) -> Launch:
    """XLA's own `dot`, or a call of cuBLAS."""
    left = around.inputs(product)[0]
    summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', product.attributes)
    depth = math.prod(left.sizes[axis] for axis in numbers(summed[1] if summed else ""))
    return Launch("dense matmuls", moved, 2 * depth * math.prod(product.results[0].sizes), left.dtype == "f32")


def _grouped_product(arrays: list[Shape], rows: int) -> Launch:
    """Whichever of the three products it is, it touches one stack of matrices and the rows in use on both sides."""
    floats = [array for array in arrays if array.dtype in ("bf16", "f32")]
    stack = max((array for array in floats if len(array.sizes) == 3), key=lambda array: array.bytes)
    _, height, width = stack.sizes
    return Launch("routed matmuls", stack.bytes + 2 * rows * (height + width), 2 * rows * height * width)


def _kernel(instruction: Instruction, around: Computation, moved: int) -> Launch:
    scope = instruction.scope
    if rows := noted("expert_rows", scope):
        return _grouped_product([*around.inputs(instruction), *instruction.results], rows)
    if flops := noted("attention_flops", scope):
        # Backwards, a kernel makes the scores and their gradient, then one product for each gradient that it yields.
        is_backward = "transpose(" in scope and "rematted_computation" not in scope
        gradients = sum(len(result.sizes) > 2 and result.sizes[-1] >= 64 for result in instruction.results)
        return Launch("attention", moved, flops * (2 + is_backward * gradients))
    return Launch("scan", moved)


def launch_of(instruction: Instruction, around: Computation, program: Program) -> Launch | None:
    """None for an instruction that only names or reshapes arrays, or is no work of its own."""
    if instruction.opcode not in (*_PLAIN, "dot", "custom-call"):
        return None
    fused = program[instruction.callees[0]] if instruction.opcode == "fusion" else Computation()
    moved = _bytes_moved(instruction, around, fused)
    if product := next((each for each in fused.values() if each.opcode == "dot"), None):
        return _product(moved, product, fused)
    if instruction.opcode == "dot" or 'custom_call_target="__cublas' in instruction.attributes:
        return _product(moved, instruction, around)
    if re.search(r'custom_call_target="[^"]*(mosaic|fmha)', instruction.attributes):
        return _kernel(instruction, around, moved)
    return Launch("other launches", moved)
