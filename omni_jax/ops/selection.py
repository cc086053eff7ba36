"""Which kernels could serve each op of a model on the current mesh. Nothing runs here, so the mesh may be absent."""

from dataclasses import dataclass

import jax

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.ops import attention, grouped_matmul, ssd
from omni_jax.ops.kernels import Kernels

_TABLES = {"scan": ssd.KERNELS, "attention": attention.KERNELS, "experts": grouped_matmul.KERNELS}


@dataclass(frozen=True)
class KernelRequest:
    """Overrides the choice of kernels, as NAME or NAME/BLOCKS. By default each op gets the fastest on the devices."""

    scan: str | None = None
    """The selective scan. pallas_tpu_interpret runs the TPU's kernel on the CPU."""
    attention: str | None = None
    experts: str | None = None
    """The experts' grouped matmul."""


def candidates(op: str, config: OmniConfig, dtype: str) -> list[str]:
    """The best guess first, and the XLA form last."""
    table, sizes = _TABLES[op], _sizes(op, config)
    lists = [table.candidates(*each, dtype) for each in sizes] or [["xla"]]
    return [kernel for kernel in lists[0] if all(kernel in other for other in lists)]


def _sizes(op: str, config: OmniConfig) -> list[tuple[int, ...]]:
    language = config.language
    if op == "scan":
        mamba = language.mamba
        return [(mamba.heads // mamba.groups, mamba.head_size, mamba.state_size)]
    if op == "attention":
        return [(language.head_size,), *([(config.vision.width // config.vision.heads,)] if config.vision else [])]
    if not language.experts:
        return []
    widths = (language.experts.latent_width or language.width, language.experts.width)
    return [widths, widths[::-1]]


def can_serve(op: str, kernel: str, config: OmniConfig, dtype: str) -> bool:
    """Unlike `candidates`, this admits the forms that are only for checking."""
    table, sizes = _TABLES[op], _sizes(op, config)
    if not sizes:  # a dense model has no experts
        return kernel == "xla"
    return table.runs_here(kernel) and all(table.supports(kernel, *each, dtype) for each in sizes)


def choose_kernels(config: OmniConfig, dtype: str, request: KernelRequest) -> Kernels:
    """What `request` asks for, and the best guess for each other op."""
    chosen = {}
    for op in _TABLES:
        asked, options = getattr(request, op), candidates(op, config, dtype)
        if asked and not can_serve(op, asked, config, dtype):
            kind = jax.sharding.get_abstract_mesh().abstract_device.device_kind
            raise UserError(
                f"--kernels.{op} {asked} cannot run this model in {dtype} on {kind}. These can: {', '.join(options)}."
            )
        chosen[op] = asked or options[0]
    return Kernels(**chosen)
