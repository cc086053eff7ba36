"""One device's share of a workload on the current mesh, as cases for each op."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from omni_jax.batch import PATCHES_PER_TOKEN
from omni_jax.config import OmniConfig
from omni_jax.ops.device_groups import DeviceGroups
from omni_jax.ops.experts import HEADROOM
from omni_jax.ops.tuning.cases import AttentionCase, Case, ExpertsCase, PrefillCase, ScanCase
from omni_jax.ops.workload import Workload
from omni_jax.sharding import CONTEXT, DATA, EVERY_AXIS, TENSOR, TIME, Axes, axis_size, dividing, on_cpu

# The bounds of a case's tokens. The fewest go several times round any kernel's ring of buffers, and give a GPU's
# multiprocessors more than one tile each. Past the most, a kernel only repeats itself.
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 16_384
_CPU_TOKENS = 384  # three chunks, for the interpreters
_MOST_EXPERT_ROWS, _MOST_EXPERT_BYTES = 2**16, 3 * 2**29
_REPLY_TOKENS = 256  # decoding steps that are counted against one pass over whole rows
_ROW_MULTIPLE = 128


class _Pass(NamedTuple):
    """Over all devices."""

    rows: int
    time: int
    gradients: bool = False
    prefill: bool = False


def cases_for(op: str, config: OmniConfig, dtype: str, workload: Workload) -> list[Case]:
    passes = []
    if workload.rows:
        rows = workload.rows + -workload.rows % axis_size((DATA,))
        passes.append(_Pass(rows, workload.tokens, workload.gradients))
    if workload.slots:
        passes.append(_Pass(1, workload.prefill_chunk, prefill=True))
    if op == "scan":  # every kernel decodes with the recurrence
        return [_scan(config, dtype, each) for each in passes]
    if op == "attention":  # and with XLA's attention
        return [*(_attention(config, dtype, each) for each in passes), *_vision(config, dtype, passes[0])]
    passes += [_Pass(workload.slots, 1)] if workload.slots else []
    return [case for each in passes for case in _experts(config, dtype, each, workload)]


def _share(size: int, axes: Axes) -> int:
    return size // axis_size(dividing(size, axes))


def _bounded(rows: int, time: int) -> dict[str, int]:
    if on_cpu():
        return {"rows": 1, "time": _CPU_TOKENS}
    time = min(max(time + -time % _ROW_MULTIPLE, _FEWEST_TOKENS), _MOST_TOKENS)
    return {"rows": min(rows, _MOST_TOKENS // time), "time": time}


def _scan(config: OmniConfig, dtype: str, whole: _Pass) -> Case:
    mamba = config.language.mamba
    groups = 1 if on_cpu() else _share(mamba.groups, (TENSOR,))
    return ScanCase(
        **_bounded(_share(whole.rows, (DATA,)), _share(whole.time, (CONTEXT,))),
        heads=groups * mamba.heads // mamba.groups,
        head_size=mamba.head_size,
        groups=groups,
        state_size=mamba.state_size,
        chunk_size=mamba.chunk_size,
        dtype=dtype,
        gradients=whole.gradients,
    )


def _attention(config: OmniConfig, dtype: str, whole: _Pass) -> Case:
    language = config.language
    parts = axis_size(dividing(language.query_heads, TIME))
    rows, time = _bounded(_share(whole.rows, (DATA,)), whole.time).values()
    return (PrefillCase if whole.prefill else AttentionCase)(
        rows=rows,
        time=time,
        heads=language.query_heads // parts,
        kv_heads=math.lcm(language.kv_heads, parts) // parts,
        head_size=language.head_size,
        dtype=dtype,
        gradients=whole.gradients,
    )


def _vision(config: OmniConfig, dtype: str, whole: _Pass) -> list[Case]:
    """The data is not read yet, so this takes rows that are all pictures of the smallest size."""
    if not (vision := config.vision):
        return []
    heads = _share(vision.heads, TIME)
    rows, time = _bounded(_share(whole.rows, (DATA,)), PATCHES_PER_TOKEN * whole.time).values()
    return [
        AttentionCase(
            rows=rows,
            time=time,
            heads=heads,
            kv_heads=heads,
            head_size=vision.width // vision.heads,
            causal=False,
            longest=vision.min_patches + vision.prefix_tokens,
            dtype=dtype,
            gradients=whole.gradients,
        )
    ]


def _experts(config: OmniConfig, dtype: str, whole: _Pass, workload: Workload) -> list[Case]:
    """The up and the down projection. Too large a share loses experts and rows alike, so an expert keeps its rows."""
    experts = config.language.experts
    assert experts
    width, decoding = experts.latent_width or config.language.width, whole.time == 1
    tokens = _share(whole.rows, (DATA,)) * _share(whole.time, TIME)
    matrix = width * experts.width
    # A training step casts the weights that it trains. Sampling between steps reads them as they lie.
    as_trained = workload.gradients and not workload.adapter_rank and not whole.gradients
    weight_dtype = "float32" if as_trained else dtype
    groups = DeviceGroups.cheapest(dividing(experts.count, EVERY_AXIS), tokens * width, 2 * experts.count * matrix)
    held, rows = experts.count // groups.size, (tokens if decoding else max(tokens, _FEWEST_TOKENS)) * experts.per_token
    while held > 1 and held * matrix * jnp.dtype(weight_dtype).itemsize > _MOST_EXPERT_BYTES:
        held, rows = held // 2, -(-rows // 2)
    rows = min(rows, _MOST_EXPERT_ROWS)
    buffer = rows if groups.size == 1 else math.ceil(HEADROOM * rows / _ROW_MULTIPLE) * _ROW_MULTIPLE
    used = rows - (not decoding)  # a pass has padding
    return [
        ExpertsCase(
            rows=used,
            spare_rows=min(buffer, groups.size * rows) - used,
            experts=held,
            input_width=inputs,
            output_width=outputs,
            weight_dtype=weight_dtype,
            adapter_rank=workload.adapter_rank,
            dtype=dtype,
            gradients=whole.gradients,
            calls=_REPLY_TOKENS if decoding else 1,
        )
        for inputs, outputs in ((width, experts.width), (experts.width, width))
    ]
