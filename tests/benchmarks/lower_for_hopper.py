"""Lower the benchmark's kernels for an absent H100, at the released widths, and print the kernels' names."""

import jax

from benchmarks.accelerator.cases import Cases, unit_config
from benchmarks.accelerator.programs import Programs
from benchmarks.accelerator.protocol import with_layers
from benchmarks.accelerator.sweep import sweep
from omni_jax.hardware import absent_mesh
from omni_jax.model.layers import Execution
from omni_jax.model.omni import Omni
from omni_jax.ops.selection import KernelRequest, choose_kernels

cases = Cases(with_layers(unit_config(small=False), "M*E"), tokens=1024, seed=0)
with absent_mesh("h100-1") as mesh:
    kernels = choose_kernels(cases.model.config, "bfloat16", KernelRequest())
    assert sweep(cases.language, kernels)
    shapes = {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))
        for name, (_, shape, dtype) in cases.unit().inputs.items()
    }
    unit = Programs(Omni(cases.model.config, Execution("bfloat16", kernels, "none"))).jitted["unit"]
    assert "mosaic_gpu" in unit.trace(shapes).lower(lowering_platforms=("cuda",)).as_text()
print(kernels)
