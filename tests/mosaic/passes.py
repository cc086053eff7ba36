"""Runs kernels through Mosaic's layout passes. It needs jaxlib 0.8.1, the last release that has them.

Each line of input is a JSON pair: a serialised kernel and a TPU generation. Each line of output is a JSON string, which
is empty if the kernel passed and is otherwise the compiler's complaint.
"""

import json
import sys

from jax._src.interpreters import mlir
from jax._src.lib import tpu
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager


def pipeline(generation):
    chip = f"hardware-generation={generation}"
    vectors = f"{chip} sublane-count=8 lane-count=128"
    mxu = 128 if generation < 6 else 256
    matrices = f"mxu-contracting-size={mxu} mxu-noncontracting-size={mxu} max-sublanes-in-scratch=72"
    return [
        "mosaic-serde{serialize=false}",
        f"func.func(tpu-infer-memref-layout{{{vectors}}})",
        "canonicalize,cse",
        f"func.func(pre-canonicalization-optimization{{{vectors}}})",
        f"func.func(tpu-canonicalize-mosaic{{{chip}}})",
        "canonicalize,cse",
        f"func.func(tpu-infer-vector-layout{{{vectors}}})",
        f"func.func(tpu-relayout-insertion{{{vectors}}})",
        f"func.func(tpu-apply-vector-layout{{{vectors} {matrices}}})",
    ]


def respell_waits(module):
    """Newer releases have another op to wait for a copy, which their serialiser does not write in the older way."""
    waits = []

    def note(op):
        if op.name == "stable_mosaic.tpu.wait_dma" and len(op.operands) == 3:
            waits.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for wait in waits:
        source, target, semaphore = wait.operands
        ir.Operation.create(
            "stable_mosaic.tpu.wait_dma2",
            operands=[semaphore, source, target],
            attributes={"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1, 1, 0, 0])},
            ip=ir.InsertionPoint(wait),
        )
        wait.erase()


def complaint(serialised, generation):
    with mlir.make_ir_context() as context, ir.Location.unknown():
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(serialised)
        respell_waits(module)
        for stage in pipeline(generation):
            try:
                PassManager.parse(f"builtin.module({stage})").run(module.operation)
            except ir.MLIRError as error:
                return f"{stage}: {[diagnostic.message for diagnostic in error.error_diagnostics]}"
    return ""


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(complaint(*json.loads(line))), flush=True)
