"""Choose each op's kernel for the current mesh, and check it against the XLA form before trusting it."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.ops import attention, grouped_matmul, ssd
from omni_jax.ops.attention.cached import KeyValues, attend_cached
from omni_jax.ops.kernels import Kernels
from omni_jax.sharding import MeshShape, make_mesh

log = logging.getLogger(__name__)

_TABLES = {"scan": ssd.KERNELS, "attention": attention.KERNELS, "experts": grouped_matmul.KERNELS}
_CHECK_TOKENS = 512
_CHECK_TOLERANCE = 0.03  # of the result's norm: several roundings to bfloat16, far below any real fault


@dataclass(frozen=True)
class KernelRequest:
    """Overrides the choice of kernels. By default each op gets the fastest that the devices can run."""

    scan: str | None = None
    """The selective scan. pallas_tpu_interpret runs the TPU's kernel on the CPU."""
    attention: str | None = None
    experts: str | None = None
    """The experts' grouped matmul."""


def _candidates(op: str, config: OmniConfig, dtype: str) -> list[str]:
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


def choose_kernels(config: OmniConfig, dtype: str, request: KernelRequest) -> Kernels:
    device = jax.sharding.get_abstract_mesh().abstract_device
    chosen: dict[str, Any] = {}
    for op, table in _TABLES.items():
        asked = getattr(request, op)
        if asked and not (
            table.runs_here(asked) and all(table.supports(asked, *sizes, dtype) for sizes in _sizes(op, config))
        ):
            raise UserError(f"--kernels.{op} {asked} cannot run this model in {dtype} on {device.device_kind}.")
        chosen[op] = asked or _candidates(op, config, dtype)[0]
    return Kernels(**chosen)


def _small_case(op: str, config: OmniConfig, dtype: str) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
    """`function(kernel, *inputs)` and inputs of the model's own widths, with documents or uneven groups."""
    language, random = config.language, np.random.default_rng(0)
    segment_ids = np.repeat([1, 2, 0], [200, 300, _CHECK_TOKENS - 500])[None]

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.standard_normal(shape), dtype)

    if op == "scan":
        mamba = language.mamba
        heads = mamba.heads // mamba.groups

        def scan(kernel: str, x: jax.Array, dt: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
            dt = jax.nn.softplus(dt.astype(jnp.float32) - 3)
            return ssd.selective_scan(
                x,
                dt,
                -jnp.ones(heads),
                b,
                c,
                jnp.asarray(segment_ids),
                None,
                kernel=kernel,
                chunk_size=mamba.chunk_size,
            )[0]

        shapes = [(heads, mamba.head_size), (heads,), (1, mamba.state_size), (1, mamba.state_size)]
        return scan, [normal(1, _CHECK_TOKENS, *shape) for shape in shapes]
    if op == "attention":
        heads_and_sizes = [(2, language.head_size), (1, language.head_size), (1, language.head_size)]
        heads_and_sizes += [(1, config.vision.width // config.vision.heads)] * 3 if config.vision else []

        def attend(kernel: str, *arrays: jax.Array) -> jax.Array:
            """Rows with a cache, which need no gradient; the language model's; and the vision tower's."""
            query, key, value = (jax.lax.stop_gradient(x).reshape(2, -1, *x.shape[2:]) for x in arrays[:3])
            earlier = jnp.tile(key, (1, 2, 1, 1))
            cache = KeyValues(earlier, earlier, jnp.array([0, 100]))
            results = [attend_cached(query, key, value, jnp.ones(key.shape[:2]), cache, kernel=kernel)[0].ravel()]
            for (query, key, value), causal in zip(itertools.batched(arrays, 3), (True, False), strict=False):
                mixed = attention.attend(
                    query, key, value, jnp.asarray(segment_ids), causal=causal, kernel=kernel, longest=300
                )
                results.append(jnp.where(segment_ids[..., None, None] > 0, mixed, 0).ravel())
            return jnp.concatenate(results)

        return attend, [normal(1, _CHECK_TOKENS, *shape) for shape in heads_and_sizes]
    assert language.experts
    sizes = np.array([3, 0, 200, _CHECK_TOKENS - 203], np.int32)

    def multiply(kernel: str, rows: jax.Array, weight: jax.Array) -> jax.Array:
        local = partial(grouped_matmul.grouped_matmul, kernel=kernel)
        return jax.shard_map(local, out_specs=jax.P(), check_vma=False)(rows, weight, jnp.asarray(sizes))

    weight = normal(len(sizes), language.experts.width, language.width).astype(jnp.float32)  # as when it trains
    return multiply, [normal(_CHECK_TOKENS, language.width), weight]


def _fault(op: str, kernel: str, config: OmniConfig, dtype: str) -> str | None:
    """How `kernel` departs from the XLA form, in value or gradient."""

    def results(function: Callable[..., jax.Array], *inputs: jax.Array) -> list[jax.Array]:
        value, pull_back = jax.vjp(function, *inputs)
        return [result.astype(jnp.float32) for result in (value, *pull_back(value))]

    with jax.set_mesh(make_mesh(MeshShape(1), jax.local_devices()[:1])):
        case, inputs = _small_case(op, config, dtype)
        expected = jax.device_get(jax.jit(partial(results, partial(case, "xla")))(*inputs))
        try:
            actual = jax.device_get(jax.jit(partial(results, partial(case, kernel)))(*inputs))
        except Exception as error:  # a compiler or driver can refuse in many ways
            return f"it raised {type(error).__name__}: {str(error)[:500]}"
    error_ = np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected, strict=True)])
    return None if error_ <= _CHECK_TOLERANCE else f"its relative error is {error_:.3g}"


def verified(kernels: Kernels, config: OmniConfig, dtype: str) -> Kernels:
    """`kernels`, with the XLA form in place of any that fails its check on any host."""
    for op in (field.name for field in fields(Kernels)):
        if (kernel := getattr(kernels, op)) == "xla":
            continue
        fault = _fault(op, kernel, config, dtype)
        if multihost_utils.process_allgather(np.array(fault is not None)).any():
            log.warning(
                "KERNEL CHECK FAILED: %s for %s, as %s. Using the slower XLA form.",
                kernel,
                op,
                fault or "another host found",
            )
            kernels = replace(kernels, **{op: "xla"})  # type: ignore[arg-type]
    return kernels
