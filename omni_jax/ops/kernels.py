"""Which kernel serves each op. The choice follows the mesh's devices, so a step also compiles for absent hardware."""

from dataclasses import dataclass
from typing import Literal

type ScanKernel = Literal["recurrence", "xla", "pallas_tpu", "pallas_tpu_interpret"]


@dataclass(frozen=True)
class Kernels:
    scan: ScanKernel = "xla"
