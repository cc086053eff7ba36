"""The other kernels and block sizes that the device can run."""

import itertools

from omni_jax.config import LanguageConfig
from omni_jax.ops import attention, grouped_matmul, ssd
from omni_jax.ops.kernels import Kernels

_OP_OF_KIND = {"experts": "experts", "scan": "scan", "attention": "attention", "decode": "experts"}


def sweep(language: LanguageConfig, in_use: Kernels) -> list[tuple[str, str, str]]:
    """A kind of case, an op and a kernel for it. The kinds take turns, so that each is tried before time runs out."""
    mamba, experts = language.mamba, language.experts
    assert experts
    candidates = {
        "scan": ssd.candidates(mamba.heads // mamba.groups, mamba.head_size, mamba.state_size, "bfloat16"),
        "attention": attention.candidates(language.head_size, "bfloat16"),
        "experts": grouped_matmul.candidates(language.width, experts.width, "bfloat16"),
    }
    by_kind = [
        [(kind, op, kernel) for kernel in candidates[op] if kernel != getattr(in_use, op)]
        for kind, op in _OP_OF_KIND.items()
    ]
    return [trial for turn in itertools.zip_longest(*by_kind) for trial in turn if trial]
