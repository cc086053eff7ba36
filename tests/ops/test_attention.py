from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.errors import UserError
from omni_jax.ops.attention import KERNELS, attend, supports
from omni_jax.ops.attention.cached import KeyValues, attend_cached
from omni_jax.ops.attention.one_row import as_one_row
from omni_jax.ops.attention.ranges import KeyRanges, segment_ranges
from omni_jax.ops.attention.xla import blockwise_attention
from omni_jax.sharding import TOKENS, shard
from tests.ops.accelerators import compile_without_spills, gpu_interpreter, lower_for, tracing_for
from tests.support import assert_trees_close, on_mesh

FLOAT32, BFLOAT16 = 1e-5, 2**-6


def packed(time, *rows):
    """Segment ids from each row's document lengths; the rest is padding."""
    return np.stack([np.repeat([*range(1, len(row) + 1), 0], [*row, time - sum(row)]) for row in rows]).astype(np.int32)


def inputs(segment_ids, heads, kv_heads, size, dtype=jnp.float32):
    """Query, key, value and the output's gradient."""
    random = np.random.default_rng(0)
    counts = heads, kv_heads, kv_heads, heads
    return [random.normal(size=(*segment_ids.shape, count, size)).astype(dtype) for count in counts]


def visible_pairs(segment_ids, causal):
    time = segment_ids.shape[1]
    visible = (segment_ids[:, :, None] == segment_ids[:, None]) & (segment_ids[:, None] > 0) | np.eye(time, dtype=bool)
    return np.tril(visible) if causal else visible


def dense(query, key, value, visible):
    key, value = (jnp.repeat(array, query.shape[2] // key.shape[2], axis=2) for array in (key, value))
    scores = jnp.einsum("rqhd,rkhd->rhqk", query, key) / np.sqrt(query.shape[-1])
    return jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)), value)


def with_gradients(function, query, key, value, d_output):
    output, backward = jax.vjp(function, query, key, value)
    return output, *backward(d_output)


def reference(arrays, visible):
    function = partial(with_gradients, partial(dense, visible=visible))
    return jax.jit(function)(*(array.astype(np.float32) for array in arrays))


def attend_with_gradients(query, key, value, d_output, segment_ids, **options):
    *arrays, segment_ids = (shard(array, TOKENS) for array in (query, key, value, d_output, segment_ids))
    return with_gradients(partial(attend, segment_ids=segment_ids, **options), *arrays)


def check(segment_ids, causal, heads=4, kv_heads=2, size=16, dtype=jnp.float32, mesh=(1, 1, 1), **options):
    arrays = inputs(segment_ids, heads, kv_heads, size, dtype)
    expected = reference(arrays, visible_pairs(segment_ids, causal))
    with on_mesh(*mesh):
        actual = jax.jit(partial(attend_with_gradients, causal=causal, **options))(*arrays, segment_ids)
    assert_trees_close(actual, expected, FLOAT32 if dtype == jnp.float32 else BFLOAT16)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "segment_ids",
    [packed(40, [40], [7, 1, 20], []), packed(333, [130, 3, 190], [], [333])],
    ids=["one block", "ragged blocks"],
)
def test_xla_equals_dense(segment_ids, causal):
    check(segment_ids, causal, kernel="xla")


def test_xla_in_bfloat16():
    check(packed(333, [130, 3, 190]), True, dtype=jnp.bfloat16, kernel="xla")


@pytest.mark.parametrize(("mesh", "heads", "kv_heads"), [((2, 2, 2), 8, 2), ((1, 4, 4), 32, 2), ((1, 2, 4), 6, 3)])
def test_meshes_equal_dense(mesh, heads, kv_heads):
    check(packed(160, [100, 50], [9, 151]), True, heads, kv_heads, mesh=mesh, kernel="xla")


def test_xla_reads_a_longer_cache():
    query, _, _, d_output = inputs(packed(3, [], []), 4, 2, 16)
    _, key, value, _ = inputs(packed(300, [], []), 4, 2, 16)
    ranges = KeyRanges(np.array([[0], [140]]).repeat(3, 1), np.array([[5], [298]]) + np.arange(3))
    visible = (np.arange(300) >= ranges.start[..., None]) & (np.arange(300) < ranges.stop[..., None])
    actual = with_gradients(jax.jit(partial(blockwise_attention, ranges=ranges)), query, key, value, d_output)
    assert_trees_close(actual, reference((query, key, value, d_output), visible), FLOAT32)


@pytest.mark.parametrize(
    ("causal", "size", "kv_heads", "longest", "mesh"), [(True, 128, 1, None, (1, 1, 1)), (False, 80, 2, 200, (1, 1, 2))]
)
def test_splash_equals_dense(causal, size, kv_heads, longest, mesh, monkeypatch):
    monkeypatch.setattr("omni_jax.ops.attention.splash.BLOCKS", {"default": 128})
    segment_ids = packed(320, [100, 200, 3], [], [150, 170])
    check(segment_ids, causal, 2, kv_heads, size, mesh=mesh, kernel="splash_interpret", longest=longest)


def between_nans():
    """Three documents, of which the outer two are NaN: a block that was visited and masked would spread it."""
    segment_ids = packed(384, [128, 128, 128])
    arrays = inputs(segment_ids, 1, 1, 64, jnp.bfloat16)
    for array in arrays:
        array[:, :128] = array[:, 256:] = np.nan
    return *arrays, segment_ids


@pytest.mark.slow
def test_splash_skips_other_documents(monkeypatch):
    monkeypatch.setattr("omni_jax.ops.attention.splash.BLOCKS", {"default": 128})
    function = jax.jit(partial(attend_with_gradients, causal=False, kernel="splash_interpret"))
    assert np.isfinite(np.asarray(function(*between_nans()), np.float32)[:, 0, 128:256]).all()


def library_forward(query, key, value, *, k_start, k_end, logits_scale, **_):
    """Stands in for the library's forward kernel, whose named barriers the interpreter cannot run."""
    position = jnp.arange(len(key))
    visible = (position >= k_start[..., None]) & (position < k_end[..., None])
    keys = jnp.repeat(key, query.shape[1] // key.shape[1], axis=1)
    scores = jnp.einsum("qhd,khd->hqk", query, keys, preferred_element_type=jnp.float32) * logits_scale
    peak = scores.max(-1, where=visible, initial=-jnp.inf)
    output = dense(*(array[None].astype(jnp.float32) for array in (query, key, value)), visible)[0]
    return output.astype(query.dtype), (peak, jnp.exp(scores - peak[..., None]).sum(-1, where=visible))


@pytest.mark.parametrize(
    ("time", "context", "padded"), [(64, 300, 384), (128, 300, 384), (64, 256, 256), (192, 90, 256)]
)
def test_kernels_get_whole_blocks_of_keys(time, context, padded):
    def attention(query, key, value, ranges):
        assert len(key) == len(value) == padded >= ranges.stop.max()
        return query

    query, key = np.zeros((1, time, 1, 1)), np.zeros((1, context, 1, 1))
    as_one_row(attention, 128, (query, key, key), KeyRanges(np.zeros((1, time), int), np.full((1, time), context)))


@pytest.mark.parametrize("kernel", ["xla", "mosaic_gpu"])
def test_each_row_reads_only_its_own_cache(kernel, monkeypatch):
    monkeypatch.setattr("omni_jax.ops.attention.hopper.library.flash_attention_kernel", library_forward)
    whole = packed(128, [128], [70], [100])
    query, key, value, _ = inputs(whole, 4, 2, 64)
    cache, outputs = KeyValues(*np.zeros((2, 3, 300, 2, 64), np.float32), np.zeros(3, np.int32)), []
    for chunk in zip(*(np.split(array, 2, axis=1) for array in (query, key, value, whole)), strict=True):
        output, cache = jax.jit(partial(attend_cached, kernel=kernel))(*chunk, cache)
        outputs.append(output)
    expected = dense(query, key, value, visible_pairs(whole, causal=True))
    assert_trees_close(np.concatenate(outputs, 1)[whole > 0], np.asarray(expected)[whole > 0], FLOAT32)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["mosaic_gpu", "mma"])
@pytest.mark.parametrize(("causal", "heads", "kv_heads", "size"), [(True, 8, 2, 128), (False, 1, 1, 80)])
def test_gpu_gradients_equal_dense(kernel, causal, heads, kv_heads, size, monkeypatch):
    from omni_jax.ops.attention.flash import flash_attention

    blocks = KERNELS.blocks(kernel)
    monkeypatch.setattr(blocks.library, "flash_attention_kernel", library_forward)
    segment_ids = packed(250, [140, 3, 100]) if causal else packed(320, [310], [7, 1, 150, 130])
    arrays = inputs(segment_ids, heads, kv_heads, size, jnp.bfloat16)
    expected = reference(arrays, visible_pairs(segment_ids, causal))

    def flash(query, key, value):
        return flash_attention(query, key, value, segment_ranges(segment_ids, causal), causal, blocks)

    with gpu_interpreter(cores=4):  # two programs then share a key's four query heads
        assert_trees_close(jax.jit(partial(with_gradients, flash))(*arrays), expected, BFLOAT16)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["mosaic_gpu", "mma"])
def test_gpu_gradients_skip_other_documents(kernel):
    from omni_jax.ops.attention.backward import attention_gradients

    *arrays, segment_ids = between_nans()
    query, key, value, d_output = (array[0] for array in arrays)
    ranges = jax.tree.map(lambda bound: np.asarray(bound)[0], segment_ranges(segment_ids, causal=False))
    with gpu_interpreter():
        function = jax.jit(partial(attention_gradients, causal=False, streaming=KERNELS.blocks(kernel).backward))
        gradients = np.asarray(function(query, key, value, ranges, value, np.zeros((1, 384)), d_output), np.float32)
    assert np.isfinite(gradients[:, 128:256]).all()


@pytest.mark.parametrize(("time", "cores", "splits"), [(4096, 132, 4), (65_536, 132, 1), (128, 132, 16), (256, 4, 2)])
def test_query_heads_are_split_until_every_multiprocessor_has_work(time, cores, splits):
    from omni_jax.ops.attention.backward import head_splits

    with tracing_for("h100", cores):
        assert head_splits(time, 32, 2) == splits


def test_xla_visits_every_block_of_a_short_row_on_an_accelerator():
    segment_ids = packed(1500, [1100, 390], [30, 1470])
    arrays = inputs(segment_ids, 2, 1, 16)

    def xla(query, key, value):
        return blockwise_attention(query, key, value, segment_ranges(segment_ids, causal=True))

    with tracing_for("t4"):
        program = jax.make_jaxpr(partial(with_gradients, xla))(*arrays)
        actual = jax.jit(partial(with_gradients, xla))(*arrays)
    assert "while" not in str(program)
    assert_trees_close(actual, reference(arrays, visible_pairs(segment_ids, causal=True)), FLOAT32)


def test_unsupported_heads_are_refused():
    assert supports("xla", 7, jnp.float32)
    assert all(supports(kernel, size, jnp.bfloat16) for kernel in ("mosaic_gpu", "splash") for size in (80, 128))
    assert not supports("mosaic_gpu", 128, jnp.float32)
    with pytest.raises(ValueError, match="heads of 16"):
        check(packed(8, [8]), True, dtype=jnp.bfloat16, kernel="mosaic_gpu")


RELEASED_SHAPES = [
    (1, 262_144, 2, 1, 128, True, None),
    (2, 4096 + 64, 32, 2, 128, True, None),
    (1, 1_048_576, 1, 1, 80, False, 13_324),
]


def lower_attention(hardware, kernel, rows, time, heads, kv_heads, size, causal, longest):
    arrays = [((rows, time, count, size), jnp.bfloat16) for count in (heads, kv_heads, kv_heads, heads)]
    function = partial(attend_with_gradients, causal=causal, kernel=kernel, longest=longest)
    return lower_for(hardware, function, *arrays, ((rows, time), jnp.int32))


def test_splash_refuses_more_blocks_than_it_can_list():
    with pytest.raises(UserError, match="too many blocks"):
        lower_attention("v6e-1", "splash", *RELEASED_SHAPES[-1][:-1], longest=None)


@pytest.mark.slow
@pytest.mark.parametrize("shape", RELEASED_SHAPES)
@pytest.mark.parametrize("hardware", ["v5p-2", "v6e-1"])
def test_lowers_for_tpus(hardware, shape):
    assert lower_attention(hardware, "splash", *shape).as_text().count("tpu_custom_call") == 2


@pytest.mark.slow
@pytest.mark.parametrize("shape", RELEASED_SHAPES)
def test_compiles_for_hopper(shape, capfd, monkeypatch):
    compiled = compile_without_spills(
        partial(lower_attention, "h100-1", "mosaic_gpu", *shape), capfd, monkeypatch, kernels=3
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30
