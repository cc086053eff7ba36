"""In bfloat16, each kernel and the whole step are no further from float32 than transformers' bfloat16 is."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of, with_weights
from omni_jax.ops.attention import KERNELS, attend, query_dtype
from omni_jax.ops.attention.ranges import segment_ranges
from omni_jax.ops.grouped_matmul import grouped_matmul
from omni_jax.ops.ssd import selective_scan
from omni_jax.train.step import Step, cross_entropy, trainable_paths
from omni_jax.weights.names import tensors
from tests.goldens import rounding
from tests.goldens.family import GOLDENS, read_golden
from tests.goldens.ours import CHATS, batch_of, load_float32
from tests.ops.accelerators import gpu_interpreter, tpu_interpreter
from tests.ops.test_attention import library_forward
from tests.support import CHECKPOINT

TIE = 1.01  # where both sides round at the same places, the order of their sums decides which is nearer
IN_FLOAT32 = ("dt_bias", "a_log", "weight", "query")  # as when they train, and as a projection leaves it


def error_ratios(actual, expected, theirs):
    """Our error over transformers', by kind."""
    ours = rounding.errors_by_kind(actual, expected)
    assert ours.keys() == theirs.keys()
    return {kind: ours[kind] / theirs[kind] for kind in theirs}


def with_gradients(op, inputs, dtype):
    @jax.jit
    def run(d_y, **leaves):
        y, pull_back = jax.vjp(lambda leaves: op(**leaves), leaves)
        return pull_back(d_y)[0] | {"y": y}

    return jax.device_get(run(**{n: x if n in IN_FLOAT32 else x.astype(dtype) for n, x in inputs.items()}))


def op_ratios(name, op, inputs, kernel, interpreter=nullcontext):
    with interpreter():
        actual = with_gradients(partial(op, kernel), inputs, jnp.bfloat16)
    expected = with_gradients(partial(op, "xla"), inputs, jnp.float32)
    return error_ratios(actual, expected, read_golden("bfloat16")[name])


def check(*case):
    ratios = op_ratios(*case)
    assert all(ratio <= TIE for ratio in ratios.values()), ratios


def scan(kernel, x, dt, b, c, dt_bias, a_log):
    dt, segment_ids = jax.nn.softplus(dt + dt_bias), jnp.ones(x.shape[:2], jnp.int32)
    y, _ = selective_scan(x, dt, -jnp.exp(a_log), b, c, segment_ids, kernel=kernel, chunk_size=rounding.SCAN_CHUNK)
    return y.astype(x.dtype)


def attention(kernel, query, key, value):
    query = query.astype(query_dtype(kernel, key.dtype))
    return attend(query, key, value, jnp.ones(query.shape[:2], jnp.int32), causal=True, kernel=kernel)


def matmul(kernel, rows, weight):
    return grouped_matmul(rows, weight, jnp.array(rounding.GROUP_SIZES), kernel)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("kernel", ["xla", slow("pallas_tpu_interpret"), slow("pallas_gpu_interpret")])
def test_the_scan(kernel):
    check("scan", scan, rounding.scan_inputs(), kernel)


@pytest.mark.parametrize(
    "kernel",
    [slow("xla"), slow("pallas_tpu_interpret"), pytest.param("pallas_gpu_interpret", marks=pytest.mark.rehearsal)],
)
def test_the_scan_with_a_long_memory(kernel):
    check("long_memory", scan, rounding.long_memory_inputs(), kernel)


def test_attention():
    check("attention", attention, rounding.attention_inputs(), "xla")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["mosaic_gpu", "mma"])
def test_gpu_attentions_gradients(kernel, monkeypatch):
    """The backward kernels are ours. The interpreter cannot run tokamax's forward kernel, which has a stand-in."""
    from omni_jax.ops.attention.flash import flash_attention

    def flash(kernel, query, key, value):
        if kernel == "xla":
            return attention(kernel, query, key, value)
        ranges = segment_ranges(jnp.ones(query.shape[:2], jnp.int32), causal=True)
        return flash_attention(query.astype(key.dtype), key, value, ranges, True, KERNELS.blocks(kernel))

    monkeypatch.setattr(KERNELS.blocks(kernel).library, "flash_attention_kernel", library_forward)
    ratios = op_ratios("attention", flash, rounding.attention_inputs(), kernel, gpu_interpreter)
    assert all(ratios[kind] <= TIE for kind in ("query", "key", "value")), ratios


@pytest.mark.slow
def test_splash_attention_from_its_projection():
    """Its kernel takes no scale, so the model hands it a query that has not been rounded yet."""
    check("float32_query", attention, rounding.attention_inputs_with_a_float32_query(), "splash_interpret")


@pytest.mark.parametrize(
    ("kernel", "interpreter"),
    [
        ("xla", nullcontext),
        slow("mosaic_gpu", gpu_interpreter),
        slow("mma", gpu_interpreter),
        slow("tcgen05", partial(gpu_interpreter, "b200")),
        slow("mosaic_tpu", tpu_interpreter),
    ],
)
def test_the_grouped_matmul(kernel, interpreter):
    check("matmul", matmul, rounding.matmul_inputs(), kernel, interpreter)


def loss_and_logprobs(logprobs, batch):
    return cross_entropy(logprobs, batch) | {"logprobs": logprobs * batch.loss_mask.sum()}  # the step divides by this


@pytest.mark.slow
def test_the_whole_step():
    """Over all kinds the bound is strict. A single kind has few numbers, so it gets three standard errors."""
    batch = batch_of(CHECKPOINT, [list(CHATS)[:12]], np.load(GOLDENS / "mel_frames.npy"))

    def steps(step, dtype):
        model, gradients_of = load_float32(CHECKPOINT, execution=Execution(dtype)), jax.jit(step.gradients)
        stored = weights_of(model)
        for draw in rounding.DRAWS:
            weights = {path: rounding.redrawn(stored[path], draw) for path in trainable_paths(model, ())}
            biases = {path: rounding.router_bias(len(stored[path]), draw) for path in stored if "correction" in path}
            weights, biases = (
                {path: jax.device_put(array, stored[path].sharding) for path, array in arrays.items()}
                for arrays in (weights, biases)
            )
            gradients, metrics, _ = jax.device_get(gradients_of(with_weights(model, biases), weights, batch))
            yield {part.name: part.of(gradients[part.path]) for part in tensors(gradients)}, metrics

    actual = [
        gradients | {"logprobs": metrics["logprobs"][np.asarray(batch.loss_mask)]}
        for gradients, metrics in steps(Step(loss=loss_and_logprobs), "bfloat16")
    ]
    # The plain step is the program that tests/model has compiled, and holds to transformers' float32.
    golden = read_golden("bfloat16")
    exact = zip(steps(Step(), "float32"), golden["float32_logprobs"], strict=True)
    expected = [gradients | {"logprobs": logprobs} for (gradients, _), logprobs in exact]
    draws = list(map(error_ratios, actual, expected, golden["step"]))
    logs = {kind: np.log([ratios[kind] for ratios in draws]) for kind in draws[0]}
    summary = ", ".join(f"{kind} {np.exp(values.mean()):.2f}" for kind, values in logs.items())
    print(f"Our error over transformers' is {np.exp(np.mean(list(logs.values()))):.3f}: {summary}")
    assert np.mean(list(logs.values())) <= 0
    assert logs["logprobs"].mean() <= 0
    assert not [kind for kind, values in logs.items() if not values.mean() <= 3 * scipy.stats.sem(values)]
