import json
import os
import subprocess
from pathlib import Path

import pytest
from jax._src import tpu_custom_call
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir.passmanager import PassManager

from omni_jax.hardware import absent_mesh
from tests.ops.accelerators import lower_for


def serialised(module):
    """As text, in the newest version of Mosaic's format that jaxlib 0.8.1 reads."""
    with module.context as context, module.operation.location:
        context.allow_unregistered_dialects = True
        copy = module.operation.clone(ip=False)
        PassManager.parse("builtin.module(mosaic-serde{serialize=true target-version=9})").run(copy)
        return copy.get_asm(print_generic_op_form=True)


@pytest.fixture(scope="session")
def old_compiler():
    if not (python := os.environ.get("MOSAIC_PYTHON")):
        pytest.fail("Set MOSAIC_PYTHON to a Python with jax 0.8.1 and jaxlib 0.8.1.", pytrace=False)
    command = [python, Path(__file__).with_name("passes.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture
def complaints(old_compiler, monkeypatch):
    """Lowers a function for a TPU, and gives the layout passes' complaint about each kernel in it, or ""."""
    kernels, to_assembly = [], tpu_custom_call._lower_mosaic_module_to_asm

    def keeping(module, **options):
        kernels.append(serialised(module))
        return to_assembly(module, **options)

    def ask(kernel, generation):
        print(json.dumps([kernel, generation]), file=old_compiler.stdin, flush=True)
        return json.loads(old_compiler.stdout.readline())

    def run(chip, function, *shapes_and_dtypes):
        kernels.clear()
        lower_for(f"{chip}-1", function, *shapes_and_dtypes)
        with absent_mesh(f"{chip}-1"):
            generation = pltpu.get_tpu_info().generation
        return [ask(kernel, generation) for kernel in kernels]

    monkeypatch.setattr(tpu_custom_call, "_lower_mosaic_module_to_asm", keeping)
    return run
