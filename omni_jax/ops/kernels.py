"""Which kernel serves each op. The choice follows the mesh's devices, so a step also compiles for absent hardware."""

from dataclasses import dataclass
from typing import Literal

type ScanKernel = Literal[
    "recurrence", "xla", "pallas_tpu", "pallas_tpu_interpret", "pallas_gpu", "pallas_gpu_interpret"
]
type AttentionKernel = Literal["xla", "mosaic_gpu", "splash", "splash_interpret"]
type MatmulKernel = Literal["xla", "mosaic_gpu", "mosaic_tpu"]


@dataclass(frozen=True)
class Kernels:
    scan: ScanKernel = "xla"
    attention: AttentionKernel = "xla"
    experts: MatmulKernel = "xla"

    def __str__(self) -> str:
        return ", ".join(f"{op} {kernel}" for op, kernel in vars(self).items())
