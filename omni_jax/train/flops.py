"""The useful arithmetic of a training step, for MFU. Padding and recomputation do not count."""

import math
from collections.abc import Collection, Iterable

from omni_jax.batch import PATCHES_PER_TOKEN
from omni_jax.config import ATTENTION
from omni_jax.inputs.example import Clip, Example
from omni_jax.model.omni import Omni
from omni_jax.model.state import variables


class FlopCounter:
    def __init__(self, model: Omni, trainable: Collection[str]) -> None:
        self._config = model.config
        experts, trained = model.config.language.experts, {path.partition(".")[0] for path in trainable}
        # Gradients flow back through a tower only if something in it trains.
        self._passes = {part: 2 if part in trained else 1 for part in ("vision", "audio")}
        self._a_token = dict.fromkeys(
            ("language", "head", "vision", "vision_projector", "audio", "audio_projector"), 0.0
        )
        for path, variable in variables(model).items():
            if not variable.split or path.endswith(("embeddings", "pos_embed")) or path.startswith("mtp."):
                continue
            part = "head" if path.endswith("lm_head") else path.partition(".")[0]
            share = experts.per_token / experts.count if experts and ".experts." in path else 1
            products = self._passes.get(part, 2) + (path in trainable)
            self._a_token[part] += 2 * products * share * math.prod(variable.shape)

    def __call__(self, examples: Iterable[Example]) -> float:
        language, vision, cost = self._config.language, self._config.vision, self._a_token
        a_causal_pair = 6 * language.pattern.count(ATTENTION) * language.query_heads * language.head_size
        total = 0.0
        for example in examples:
            total += len(example) * (cost["language"] + len(example) * a_causal_pair)
            total += int(example.loss_mask.sum()) * cost["head"]
            for span in example.spans:
                if isinstance(span.item, Clip):
                    total += span.tokens * (cost["audio"] + cost["audio_projector"])
                elif vision:
                    patches = span.tokens * PATCHES_PER_TOKEN
                    a_pair = 4 * (2 * self._passes["vision"] - 1) * vision.depth * vision.width
                    total += patches * (cost["vision"] + patches * a_pair) + span.tokens * cost["vision_projector"]
        return total
