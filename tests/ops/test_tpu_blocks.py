"""How the TPU kernels fit each chip."""

import pytest

from omni_jax.errors import UserError
from omni_jax.hardware import absent_mesh
from omni_jax.ops.attention.splash import _block_size
from omni_jax.ops.ssd import tpu
from tests.ops.test_ssd_oracle import actual, draw, expected, segments
from tests.support import assert_trees_close

GROUPS = [(8, 64, 128), (14, 64, 128), (16, 64, 128), (12, 80, 128), (16, 80, 128), (32, 64, 256), (7, 128, 256)]


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "tpu7x"])
def test_every_siblings_scan_fits_vmem_in_whole_lanes(chip):
    with absent_mesh(f"{chip}-1"):
        limit = tpu._vmem_limit(interpret=False)
    for heads, head_size, state in GROUPS:
        for blocks, itemsize in [(blocks, itemsize) for blocks in tpu.BLOCKS.values() for itemsize in (2, 4)]:
            count, padded = tpu.program_shape(heads, head_size, state, itemsize, blocks, limit)
            assert heads % count == 0 and count * padded % tpu.LANES == 0 and padded >= head_size
            assert tpu.vmem_bytes(count, padded, state, blocks.chunk, itemsize) <= limit
    assert tpu.program_shape(8, 64, 128, 2, tpu.BLOCKS["default"], limit) == (8, 64)


@pytest.mark.slow
@pytest.mark.parametrize(("blocks", "heads", "head_size"), [("halves", 4, 48), ("long", 2, 64)])
def test_split_groups_padded_heads_and_long_chunks_give_the_same(blocks, heads, head_size):
    ids = segments((0, 3), (1, 150), (2, 1), (3, 120), (0, 6))[None]
    inputs, cotangents = draw(ids, 2, heads, head_size, 128)
    results = actual(inputs, ids, cotangents, f"pallas_tpu_interpret/{blocks}", 128)
    assert_trees_close(results, expected(inputs, ids, cotangents), 3e-5)


def test_splash_blocks_shrink_to_the_chip_and_grow_with_the_row():
    with absent_mesh("v5p-2"):
        assert _block_size(2048, 1, 4096, 4096, causal=True, interpret=False) == 1024
        assert _block_size(512, 1, 4096, 4096, causal=True, interpret=False) == 512
        assert _block_size(512, 1, 262_144, 262_144, causal=True, interpret=False) == 1024
    with absent_mesh("v4-2"):
        assert _block_size(1024, 1, 4096, 4096, causal=True, interpret=False) == 512
        with pytest.raises(UserError, match="too many blocks"):
            _block_size(1024, 1, 262_144, 262_144, causal=True, interpret=False)
