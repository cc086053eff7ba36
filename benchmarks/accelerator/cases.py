"""The work: seeded inputs that both sides get, and the arithmetic or bytes that each case needs."""

import math
from pathlib import Path

import jax
import numpy as np

from benchmarks.accelerator.protocol import ROUTER_BIAS, Case, Tiled, with_layers
from omni_jax.config import MAMBA, Json, OmniConfig, read_json
from omni_jax.inputs.example import Example
from omni_jax.model.omni import Omni
from omni_jax.model.state import weights_of
from omni_jax.train.flops import FlopCounter
from omni_jax.weights.names import tensor_name, tensors, transformers_name
from omni_jax.weights.random import initial_value

RELEASED = Path(__file__).parents[2] / "tests" / "fixtures" / "released" / "config.json"
_SMALL = {
    "hidden_size": 64,
    "vocab_size": 256,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "num_attention_heads": 4,
    "head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
}
_PERIOD = 1_048_583  # a prime, so that no two rows of a matrix repeat each other
_DOCUMENTS = 16
_DECODED = 64


def unit_config(small: bool) -> Json:
    return with_layers(read_json(RELEASED)["llm_config"] | (_SMALL if small else {}), "M*E" if small else "MEMEM*E")


def peer_name(path: str) -> str:
    """transformers stacks the experts, as we do."""
    name = transformers_name(tensor_name(path)).removeprefix("language_model.")
    return name.replace(".{}", "").removesuffix(".weight") if "{}" in name else name


def step_cases(config: Json, tokens: int, seed: int) -> list[Case]:
    """Two rows. With float32 weights, gradients and moments, two expert layers are the most that fit one H100."""
    pattern = config["hybrid_override_pattern"][-5:]
    cases = Cases(with_layers(config, pattern), tokens, seed)
    inputs = cases.weights | {"token_ids": cases.token_ids(rows=2)}
    return [
        Case(f"full step of {pattern}, 2 x {tokens}", "step", inputs, 2 * cases.row_flops(), pattern=pattern),
        Case(f"LoRA step of {pattern}, 2 x {tokens}", "lora", inputs, pattern=pattern),
    ]


def _whole(values: np.ndarray, dtype: str) -> Tiled:
    return Tiled(values.astype(dtype).ravel(), values.shape, dtype)


class Cases:
    def __init__(self, config: Json, tokens: int, seed: int) -> None:
        self.model, self.tokens, self.random = (
            Omni(OmniConfig.from_json(config, {})),
            tokens,
            np.random.default_rng(seed),
        )
        self.language = self.model.config.language
        self.weights = {peer_name(path): self._weight(path, like) for path, like in weights_of(self.model).items()}

    def all(self) -> list[Case]:
        """The most important first."""
        scans = [self.scan(rows, documents) for rows in (1, 4) for documents in (False, True)]
        experts = [self.experts(skewed=skewed) for skewed in (False, True)]
        return [experts[0], scans[0], self.unit(), self.decode(), experts[1], *scans[1:], self.attention()]

    def _weight(self, path: str, like: jax.ShapeDtypeStruct) -> Tiled:
        if path.endswith(ROUTER_BIAS):
            return _whole(2 * self.random.permutation(like.size), "float32")
        name, (_, *rest), *_ = next(tensors({path: like}))
        values = initial_value(name, (-(-min(_PERIOD, like.size) // math.prod(rest)), *rest), self.random)
        return Tiled(values.astype(np.float32).ravel()[:_PERIOD], like.shape)

    def _normal(self, *shape: int, scale: float = 1.0) -> Tiled:
        return Tiled(self.random.standard_normal(min(_PERIOD, math.prod(shape)), np.float32) * scale, shape)

    def token_ids(self, rows: int = 1, count: int | None = None) -> Tiled:
        return _whole(self.random.integers(1, self.language.vocabulary, (rows, count or self.tokens)), "int32")

    def scan(self, rows: int, documents: bool) -> Case:
        mamba, shape = self.language.mamba, (rows, self.tokens // rows)
        starts = self.random.permutation(self.tokens).reshape(shape) < _DOCUMENTS * documents
        starts[:, 0] = True
        inputs = {name: self._normal(*shape, mamba.heads, mamba.head_size) for name in ("x", "d_y")}
        inputs |= {name: self._normal(*shape, mamba.groups, mamba.state_size) for name in "bc"}
        inputs["dt"] = _whole(10 ** self.random.uniform(-3, -1, (*shape, mamba.heads)), "float32")
        inputs["a"] = _whole(-self.random.uniform(1, 16, mamba.heads), "float32")
        inputs["segment_ids"] = _whole(starts.cumsum(1), "int32")
        return Case(f"scan {rows} x {shape[1]}{', documents' * documents}", "scan", inputs)

    def experts(self, *, skewed: bool) -> Case:
        """From tokens and their routing to the gated sum. Skewed, an expert's appeal falls as one over its rank."""
        width, experts = self.language.width, self.language.experts
        assert experts
        appeal = -np.log(self.random.permutation(experts.count) + 1) * skewed
        chosen = np.argsort(appeal + self.random.gumbel(size=(1, self.tokens, experts.count)))[
            ..., -experts.per_token :
        ]
        inputs = {name: self._normal(1, self.tokens, width) for name in ("x", "d_y")}
        inputs["up"] = self._normal(experts.count, experts.width, width, scale=width**-0.5)
        inputs["down"] = self._normal(experts.count, width, experts.width, scale=experts.width**-0.5)
        inputs |= {"chosen": _whole(chosen, "int32"), "gates": _whole(self.random.random(chosen.shape), "float32")}
        flops = 12 * chosen.size * width * experts.width  # two matrices, three products each
        return Case(f"experts, {'skewed' if skewed else 'even'} routing", "experts", inputs, flops)

    def attention(self) -> Case:
        """It has no target. It is here for its kernels' check and sweep."""
        language = self.language
        inputs = {name: self._normal(1, self.tokens, language.query_heads, language.head_size) for name in ("q", "d_y")}
        inputs |= {name: self._normal(1, self.tokens, language.kv_heads, language.head_size) for name in "kv"}
        return Case("causal attention", "attention", inputs)

    def unit(self) -> Case:
        inputs = self.weights | {"token_ids": self.token_ids()}
        return Case(f"{self.language.pattern} with the head", "unit", inputs, self.row_flops())

    def row_flops(self) -> float:
        example = Example(0, np.zeros(self.tokens, np.int32), np.arange(self.tokens) > 0)
        return FlopCounter(self.model, weights_of(self.model))([example])

    def decode(self) -> Case:
        """A token reads its own experts and all other layers, and reads and writes each float32 Mamba state."""
        mamba, experts = self.language.mamba, self.language.experts
        assert experts
        a_token = 8 * self.language.pattern.count(MAMBA) * mamba.heads * mamba.head_size * mamba.state_size
        for name, weight in self.weights.items():
            share = experts.per_token / experts.count if ".experts." in name else "embeddings" not in name
            a_token += 2 * share * math.prod(weight.shape)
        inputs = self.weights | {"token_ids": self.token_ids(count=_DECODED)}
        return Case(f"decoding {_DECODED} tokens, one request", "decode", inputs, least_bytes=_DECODED * a_token)
