"""The inputs on which both sides' bfloat16 is compared with float32, and the measure. It needs only NumPy."""

import collections
import re

import numpy as np

SCAN_CHUNK = 128
GROUP_SIZES = [3, 0, 330, 51]
DRAWS = range(16)  # of the whole step: its error in one kind of weight varies by a fifth from draw to draw


def rounded(values):
    """float32 values that bfloat16 holds exactly, so that both dtypes start from the same numbers."""
    return (np.asarray(values, np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def error(pairs):
    """Of (bfloat16's, float32's) arrays taken together: their distance, as a share of float32's norm."""
    actual, expected = (
        np.concatenate([np.ravel(a).astype(np.float64) for a in side]) for side in zip(*pairs, strict=True)
    )
    return float(f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.4g}")


def errors_by_kind(actual, expected):
    """A kind spans layers and experts, or a whole tower or projector."""
    kinds = collections.defaultdict(list)
    for name in expected:
        part, _, rest = name.partition(".")
        kind = re.sub(r"backbone\.|layers\.|\d+\.", "", rest) if part == "language_model" else part
        kinds[kind].append((actual[name], expected[name]))
    return {kind: error(pairs) for kind, pairs in kinds.items()}


def redrawn(weight, draw):
    """Within 3% of the weight, which is enough for every rounding in the step to fall anew."""
    return rounded(np.asarray(weight, np.float32) * np.float32(0.97 + 0.004 * draw))


def router_bias(experts, draw):
    """Large enough to fix a router's choice, which rounding would otherwise flip for some tokens."""
    return 2 * np.random.default_rng(draw).permutation(experts).astype(np.float32)


def _normal(random, **shapes):
    return {name: rounded(random.standard_normal(shape)) for name, shape in shapes.items()}


def scan_inputs():
    """Two groups at the released sizes. Heads range from forgetting in a few tokens to keeping the whole row."""
    random, time, heads = np.random.default_rng(0), 512, 16
    x, b = (1, time, heads, 64), (1, time, 2, 128)
    inputs = _normal(random, x=x, dt=(1, time, heads), b=b, c=b, d_y=x)
    steps, rates = np.geomspace(1e-3, 0.1, heads), random.uniform(1, 16, heads)
    return inputs | {"dt_bias": rounded(np.log(np.expm1(steps))), "a_log": rounded(np.log(rates))}


def long_memory_inputs():
    """A scan whose heads forget little over many chunks, so that any rounding of the carried state adds up."""
    heads = 8  # each has one number in the gradient of dt_bias, and the error of only a few is chance
    x, b = (1, 2048, heads, 64), (1, 2048, 1, 128)
    inputs = _normal(np.random.default_rng(0), x=x, dt=x[:3], b=b, c=b, d_y=x)
    return inputs | {"dt_bias": rounded(np.linspace(-3, -2, heads)), "a_log": rounded(np.linspace(-7, -8, heads))}


def attention_inputs():
    """Causal. The queries are large, as in a trained model, whose attention is far from even."""
    query, key = (1, 512, 4, 128), (1, 512, 2, 128)
    inputs = _normal(np.random.default_rng(0), query=query, key=key, value=key, d_y=query)
    return inputs | {"query": 2 * inputs["query"]}


def attention_inputs_with_a_float32_query():
    """As its projection leaves it. Each side rounds it once: splash after scaling it, and transformers before."""
    inputs = attention_inputs()
    return inputs | {"query": 2 * np.random.default_rng(1).standard_normal(inputs["query"].shape, np.float32)}


def matmul_inputs():
    rows = sum(GROUP_SIZES)
    return _normal(np.random.default_rng(0), rows=(rows, 320), weight=(len(GROUP_SIZES), 192, 320), d_y=(rows, 192))
