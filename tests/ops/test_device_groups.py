"""The ops that share tokens in groups of devices give one device's results, at every size of group."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omni_jax.hardware import absent_mesh
from omni_jax.ops.device_groups import DeviceGroups
from omni_jax.ops.experts import routed_experts
from omni_jax.ops.gather import embed
from omni_jax.ops.grouped_matmul import grouped_matmul
from omni_jax.ops.logprobs import target_logprobs
from omni_jax.sharding import EVERY_AXIS, TOKENS, MeshShape, shard
from tests.support import assert_trees_close, on_mesh

ROWS, TIME, WIDTH, EXPERTS, CHOICES, VOCABULARY = 2, 256, 8, 16, 2, 48


@pytest.fixture(params=[1, 2, 4, 8], ids="groups of {}".format)
def group_size(request, monkeypatch):
    monkeypatch.setattr(DeviceGroups, "cheapest", lambda axes, *_: DeviceGroups(axes, request.param))
    with on_mesh(2, 2, 2):
        yield request.param


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_gradients(function, *inputs):
    def loss(*inputs):
        outputs, others = function(*inputs)
        return jnp.sin(outputs).sum(), (outputs, others)

    return jax.device_get(jax.jit(jax.grad(loss, range(len(inputs)), has_aux=True))(*inputs))


def one_matrix(weight, rows, gates, sizes):
    return grouped_matmul(rows * gates, weight, sizes, "xla")


def test_experts_drop_no_token_at_any_routing(group_size):
    inputs = normal(EXPERTS, WIDTH, WIDTH), normal(ROWS, TIME, WIDTH), normal(ROWS, TIME, CHOICES)
    even = np.arange(ROWS * TIME * CHOICES, dtype=np.int32).reshape(ROWS, TIME, CHOICES) % EXPERTS
    skewed = np.where(np.arange(TIME)[:, None] % 64 < 60, even % 2, EXPERTS)  # the rest is padding

    def loss(weight, x, gates, chosen):
        outputs, rounds = routed_experts(jax.tree_util.Partial(one_matrix, weight), x, chosen, gates)
        return jnp.sin(outputs).sum(), rounds

    def dense_loss(weight, x, gates, chosen):
        return jnp.sin(jnp.einsum("rtk,rtke,eoi,rti->rto", gates, jax.nn.one_hot(chosen, EXPERTS), weight, x)).sum()

    actual = jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))
    # A device's even share is 128 choices, and its buffer holds 256.
    for chosen, expected_rounds in ((even, 1), (skewed, -(-120 * group_size // 256))):
        (value, rounds), gradients = jax.device_get(actual(*inputs, chosen))
        with on_mesh():
            assert_trees_close((value, gradients), jax.value_and_grad(dense_loss, (0, 1, 2))(*inputs, chosen), 1e-4)
        assert rounds == expected_rounds


@pytest.mark.parametrize("summed", [False, True])
def test_the_head_equals_a_whole_softmax(group_size, summed):
    random = np.random.default_rng(0)
    targets = random.integers(0, VOCABULARY, (ROWS, TIME), np.int32)
    mask = random.random((ROWS, TIME)) < np.linspace(0, 1, TIME) * [[0.1], [1]]  # devices have very different shares
    inputs = normal(VOCABULARY, WIDTH), normal(ROWS, TIME, WIDTH)

    def chunked(head, hidden):
        logprobs, wrong = target_logprobs(head, hidden, targets, mask, chunk_size=24, temperature=0.1, summed=summed)
        return logprobs / 1e4, wrong

    def whole(head, hidden):
        logits = hidden @ head.T / 0.1  # up to 200 apart, which no exponential holds without its maximum
        logprobs = mask * jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        return (logprobs.sum() if summed else logprobs) / 1e4, mask & (logits.argmax(-1) != targets)

    actual = with_gradients(chunked, *inputs)
    with on_mesh():
        assert_trees_close(actual, with_gradients(whole, *inputs), 1e-5)


@pytest.mark.parametrize(("summed", "products"), [(True, 2), (False, 3)])
def test_a_frozen_head_gets_no_gradient_and_a_sum_needs_the_logits_once(summed, products):
    ids = np.zeros((1, 8), np.int32)

    def loss(hidden, head):
        return target_logprobs(head, hidden, ids, ids == 0, chunk_size=4, summed=summed).logprobs.sum()

    program = jax.jit(jax.value_and_grad(loss)).lower(normal(1, 8, WIDTH), normal(VOCABULARY, WIDTH)).as_text()
    assert program.count("dot_general") == products


@pytest.mark.parametrize("entries", [VOCABULARY, 4 * ROWS * TIME], ids=["more tokens than entries", "fewer"])
def test_embeddings_and_their_gradient_equal_indexing(entries):
    ids, table = np.random.default_rng(0).integers(0, entries, (ROWS, TIME), np.int32), normal(entries, WIDTH)
    expected = with_gradients(lambda table: (table[ids], ()), table)
    with on_mesh(2, 2, 2):
        assert_trees_close(with_gradients(lambda table: (embed(table, shard(ids, TOKENS)), ()), table), expected, 1e-5)


def test_a_chip_of_a_pod_looks_up_only_its_own_rows():
    with absent_mesh("v6e-256", MeshShape(context=4)) as mesh:
        table = jax.ShapeDtypeStruct((131072, 2688), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
        ids = table.update(shape=(64, 16384), dtype=jnp.int32)
        program = jax.jit(jax.grad(lambda *inputs: embed(*inputs).sum())).trace(table, ids).jaxpr
    assert "f32[1,16384,672]" in str(program) and "f32[64,16384,42]" not in str(program)


@pytest.mark.parametrize(
    ("devices", "tokens", "members"), [(8, 4096, 8), (64, 4096, 8), (64, 16384, 4), (64, 1, 64), (8, 2**20, 1)]
)
def test_groups_are_as_large_as_moves_least(devices, tokens, members):
    experts_of_a_layer = partial(DeviceGroups.cheapest, EVERY_AXIS, weight_values=128 * 2 * 2688 * 1856)
    with absent_mesh(f"v6e-{devices}"):
        assert experts_of_a_layer(tokens * 2688).size == members
