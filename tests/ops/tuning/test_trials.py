"""The cases, and the faults that they find."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.config import OmniConfig
from omni_jax.hardware import Hardware, absent_mesh
from omni_jax.ops.selection import KernelRequest, choose_kernels
from omni_jax.ops.tuning import cases
from omni_jax.ops.tuning.cases import AttentionCase, ExpertsCase, PrefillCase, ScanCase
from omni_jax.ops.tuning.shares import cases_for
from omni_jax.ops.tuning.trials import GPU_OPTIONS, TOLERANCE, run_trials, worst_error
from omni_jax.ops.workload import Workload
from omni_jax.sharding import MeshShape
from tests.ops.accelerators import lower_for
from tests.ops.test_every_candidate import lower_case
from tests.support import RELEASED

FULL = OmniConfig.from_folder(RELEASED)
OPS = ("scan", "attention", "experts")
SCAN = ScanCase(rows=1, time=48, heads=2, head_size=4, groups=1, state_size=4, chunk_size=16, dtype="float32")
ATTENTION = {"rows": 1, "time": 48, "heads": 2, "kv_heads": 1, "head_size": 8, "dtype": "float32"}
EXPERTS = ExpertsCase(
    rows=20,
    spare_rows=4,
    experts=4,
    input_width=8,
    output_width=6,
    weight_dtype="float32",
    adapter_rank=None,
    dtype="float32",
    gradients=True,
)


def shares(hardware, mesh, workload, config=FULL):
    with absent_mesh(hardware, mesh):
        return [cases_for(op, config, "bfloat16", workload) for op in OPS]


def test_cases_have_one_devices_share():
    (scan,), (language, vision), (up, down) = shares("v6e-8", MeshShape(2, 2, 2), Workload(4, 8192, gradients=True))
    assert (scan.rows, scan.time, scan.heads, scan.groups) == (2, 4096, 32, 4)
    assert (language.rows, language.time, language.heads, language.kv_heads) == (2, 8192, 8, 1)
    assert (vision.heads, vision.head_size, vision.causal) == (4, 80, False)
    assert (up.experts, up.rows + up.spare_rows) == (16, 1.5 * 4096 * 6)
    assert (up.input_width, up.output_width) == (down.output_width, down.input_width) == (2688, 1856)


def test_latent_experts_have_their_own_width():
    experts = dataclasses.replace(FULL.language.experts, latent_width=1024)
    config = dataclasses.replace(FULL, language=dataclasses.replace(FULL.language, experts=experts))
    up, down = shares("v6e-1", MeshShape(), Workload(1, 4096), config)[2]
    assert up.input_width == down.output_width == 1024


def test_a_job_that_only_generates_has_no_gradients_and_times_the_decoding_tiles():
    scans, attentions, products = shares("v6e-1", MeshShape(), Workload(slots=32, prefill_chunk=4096))
    assert not any(case.gradients for case in scans + attentions + products)
    assert isinstance(attentions[0], PrefillCase)
    assert [(case.rows, case.experts) for case in products if case.calls > 1] == [(32 * 6, 128)] * 2


@pytest.mark.parametrize("tokens", [64, 262_144])
def test_cases_are_neither_too_small_to_check_nor_too_large_to_hold(tokens):
    scans, attentions, products = shares("v6e-1", MeshShape(), Workload(4, tokens, gradients=True))
    assert all(case.time >= 16 * 128 for case in scans + attentions)
    assert all(case.rows > 90 * 128 for case in products)
    for case in scans + attentions + products:
        inputs = jax.tree.leaves(jax.eval_shape(case.inputs))
        assert sum(array.size * array.dtype.itemsize for array in inputs) < 2 * 2**30


def test_one_wrong_tile_among_thousands_shows():
    expected = np.random.default_rng(0).standard_normal((2**15, 128), np.float32)
    wrong = expected.copy()
    wrong[5000:5016] = 0
    assert np.linalg.norm(wrong - expected) / np.linalg.norm(expected) < TOLERANCE < worst_error([wrong], [expected])
    assert worst_error([jnp.asarray(expected, jnp.bfloat16)], [expected]) < TOLERANCE / 10


def wrong_gradient(x):
    return 1.1 * x - jax.lax.stop_gradient(0.1 * x)


def in_whole_blocks(cache, block=32):
    whole = cache.keys.shape[1] // block * block
    return cache._replace(keys=cache.keys[:, :whole], values=cache.values[:, :whole])


FAULTS = {
    "initial state": (SCAN, "selective_scan", lambda real, *args: real(*args[:-1], None)),
    "final state": (SCAN, "selective_scan", lambda real, *args: (real(*args)[0], args[-1])),
    "documents": (SCAN, "selective_scan", lambda real, *args: real(*args[:5], args[5].clip(0, 1), args[6])),
    "not a number": (AttentionCase(**ATTENTION), "attend", lambda real: real().at[0, 0, 0, 0].set(jnp.nan)),
    "a refusal": (AttentionCase(**ATTENTION), "attend", lambda real: 1 / 0),
    "the cache": (
        PrefillCase(**ATTENTION),
        "attend_cached",
        lambda real: real(cache=real.keywords["cache"]._replace(lengths=jnp.zeros(1, int))),
    ),
    "the cache's last keys": (
        PrefillCase(**ATTENTION),
        "attend_cached",
        lambda real: real(cache=in_whole_blocks(real.keywords["cache"])),
    ),
    "spare rows": (
        EXPERTS,
        "grouped_matmul",
        lambda real, x, w, sizes: real(x, w, sizes.at[-1].add(EXPERTS.spare_rows)),
    ),
    "the weight's gradient": (EXPERTS, "grouped_matmul", lambda real, x, w, sizes: real(x, wrong_gradient(w), sizes)),
    "adapters": (
        dataclasses.replace(EXPERTS, adapter_rank=2, gradients=False),
        "grouped_low_rank",
        lambda real, *args: 1.1 * real(*args),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_case_finds(fault, monkeypatch):
    case, name, faulty = FAULTS[fault]
    real, product = getattr(cases, name), cases.grouped_matmul

    def op(*arguments, kernel, **options):
        as_xla = partial(real, kernel="xla", **options)
        return as_xla(*arguments) if kernel == "xla" else faulty(as_xla, *arguments)

    monkeypatch.setattr(cases, "grouped_matmul", lambda *arguments, kernel: product(*arguments, "xla"))
    monkeypatch.setattr(cases, name, op)
    reason = run_trials("op", ["faulty"], [case], None)["faulty"].fault
    assert ("raised ZeroDivisionError" if fault == "a refusal" else "relative error") in reason


def test_what_a_kernel_leaves_in_spare_rows_is_no_fault(monkeypatch):
    real = cases.grouped_matmul

    @jax.custom_vjp
    def littered(rows):
        return rows.at[EXPERTS.rows :].set(jnp.nan)

    def product(rows, weight, sizes, kernel):
        return (
            real(rows, weight, sizes, "xla")
            if kernel == "xla"
            else littered(real(littered(rows), weight, sizes, "xla"))
        )

    littered.defvjp(lambda rows: (littered(rows), None), lambda _, d_rows: (littered(d_rows),))
    monkeypatch.setattr(cases, "grouped_matmul", product)
    assert run_trials("experts", ["littering"], [EXPERTS], None)["littering"].fault is None


def test_a_kernel_cannot_pass_on_the_answers_that_an_earlier_run_left(monkeypatch):
    memory = np.zeros((1, 48, 2, 8), np.float32)

    def write(kernel, answers):
        rows = slice(24 if kernel == "lazy" else None)
        memory[:, rows] = answers[:, rows]
        return memory.copy()

    def attend(query, kernel, **_):
        return jax.pure_callback(partial(write, kernel), jax.ShapeDtypeStruct(query.shape, query.dtype), query)

    monkeypatch.setattr(cases, "attend", attend)
    trials = run_trials("attention", ["sound", "lazy"], [AttentionCase(**ATTENTION)], None)
    assert trials["sound"].fault is None
    assert "relative error" in trials["lazy"].fault


@pytest.mark.slow
@pytest.mark.parametrize(("op", "kernel"), [("scan", "pallas_tpu_interpret"), ("attention", "splash_interpret")])
def test_sound_kernels_pass_in_bfloat16_with_room_to_spare(op, kernel, monkeypatch):
    monkeypatch.setattr("omni_jax.ops.tuning.trials.TOLERANCE", TOLERANCE / 2)
    case = cases_for(op, FULL, "bfloat16", Workload(1, 4096, gradients=True))[0]
    small = dataclasses.replace(case, heads=2, kv_heads=1) if op == "attention" else case
    assert run_trials(op, [kernel], [small], None)[kernel].fault is None


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["h100-1", "v6e-1"])
def test_every_case_lowers_with_the_first_choice(hardware):
    """If one did not, every run would fall back to XLA."""
    workload = Workload(1, 4096, gradients=True, adapter_rank=16, slots=8, prefill_chunk=4096)
    if Hardware.named(hardware).platform == "cuda":
        assert lower_for(hardware, jnp.sin, ((8,), jnp.float32)).compile(compiler_options=GPU_OPTIONS)
    with absent_mesh(hardware):
        kernels = choose_kernels(FULL, "bfloat16", KernelRequest())
    for op, op_cases in zip(OPS, shares(hardware, MeshShape(), workload), strict=True):
        kernel = getattr(kernels, op)
        for case in op_cases:
            text = lower_case(hardware, case, kernel).as_text()
            uses_xla = isinstance(case, PrefillCase) and hardware == "v6e-1"
            assert ("tpu_custom_call" in text or "mosaic_gpu" in text) != uses_xla, case
