"""Which kernel serves each op. The choice follows the mesh's devices, so a step also compiles for absent hardware.

A kernel is written NAME or NAME/BLOCKS. NAME is a row of the op's `KernelTable`. BLOCKS is a key of the table `BLOCKS`
in that kernel's module, which holds its block sizes. A bare NAME takes the entry "default".
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax

from omni_jax.hardware import CHIPS

_DEFAULT = "default"


@dataclass(frozen=True)
class Kernels:
    scan: str = "xla"
    attention: str = "xla"
    experts: str = "xla"

    def __str__(self) -> str:
        return ", ".join(f"{op} {kernel}" for op, kernel in vars(self).items())


def compute_capability() -> tuple[int, int]:
    """Of the current mesh's devices, or (0, 0) if they are not NVIDIA's GPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or device.platform != "gpu":
        return 0, 0
    for chip in CHIPS.values():  # the mesh may be of absent hardware, which cannot be asked
        if chip.kind == device.device_kind and chip.compute_capability:
            return chip.compute_capability
    major, _, minor = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")
    return (int(major), int(minor)) if major.isdigit() else (0, 0)


def on_hopper() -> bool:
    return compute_capability()[0] == 9


def on_ampere() -> bool:
    """Or on Ada, such as the L4, whose instructions are the same."""
    return compute_capability()[0] == 8


def on_blackwell() -> bool:
    """The B200 and its kin. The desktop chips of that name have no tensor memory."""
    return compute_capability()[0] == 10


def has_mma() -> bool:
    return compute_capability() >= (8, 0)


def on_tpu() -> bool:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform == "tpu"


def name_of(kernel: str) -> str:
    return kernel.partition("/")[0]


@dataclass(frozen=True)
class Kernel:
    """One form of an op."""

    module: str  # imported only when needed, as Pallas and tokamax are slow to import
    runs_here: Callable[[], bool] = lambda: True  # asked of the current mesh
    serves: Callable[..., bool] = lambda *_: True  # given the op's sizes and then the dtype
    only_on_request: bool = False  # a form for checking, too slow to be a candidate


@dataclass(frozen=True)
class KernelTable:
    """An op's kernels, the likeliest to be fastest first. `sizes` are those of the op's own `supports`."""

    package: str
    by_name: dict[str, Kernel]

    def module(self, kernel: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{self._row(kernel).module}")

    def variants(self, name: str) -> list[str]:
        """The kernel with each of its block sizes, the default first."""
        others = (blocks for blocks in getattr(self.module(name), "BLOCKS", ()) if blocks != _DEFAULT)
        return [name, *(f"{name}/{blocks}" for blocks in others)]

    def blocks(self, kernel: str) -> Any:
        """The block sizes that `kernel` names, or None if it has no table of them."""
        name, _, blocks = kernel.partition("/")
        if kernel not in (variants := self.variants(name)):
            raise ValueError(f"There is no kernel {kernel!r}. Its block sizes are written {', '.join(variants)}.")
        return getattr(self.module(name), "BLOCKS", {}).get(blocks or _DEFAULT)

    def runs_here(self, kernel: str) -> bool:
        """Whether there is such a kernel, and the current mesh's devices can run it."""
        name = name_of(kernel)
        return name in self.by_name and self.by_name[name].runs_here() and kernel in self.variants(name)

    def supports(self, kernel: str, *sizes: Any) -> bool:
        return self._row(kernel).serves(*sizes)

    def candidates(self, *sizes: Any) -> list[str]:
        """What is worth timing on the current mesh's devices: the best guess first and the XLA form last."""
        usable = (name for name, row in self.by_name.items() if not row.only_on_request and row.runs_here())
        return [kernel for name in usable if self.supports(name, *sizes) for kernel in self.variants(name)]

    def _row(self, kernel: str) -> Kernel:
        if name_of(kernel) not in self.by_name:
            raise ValueError(f"There is no kernel {kernel!r}. The names are {', '.join(self.by_name)}.")
        return self.by_name[name_of(kernel)]
