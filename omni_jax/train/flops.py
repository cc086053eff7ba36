"""The useful arithmetic of a training step, for MFU. Padding and recomputation do not count."""

import math
from collections.abc import Collection, Iterable

from omni_jax.batch import FRAMES_PER_TOKEN, PATCHES_PER_TOKEN, Bucket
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
        self.recomputed_a_token = 0.0  # by running the language model's layers forwards again
        for path, variable in variables(model).items():
            if not variable.split or path.endswith(("embeddings", "pos_embed")) or path.startswith("mtp."):
                continue
            part = "head" if path.endswith("lm_head") else path.partition(".")[0]
            share = experts.per_token / experts.count if experts and ".experts." in path else 1
            products = self._passes.get(part, 2) + (path in trainable)
            self._a_token[part] += 2 * products * share * math.prod(variable.shape)
            self.recomputed_a_token += 2 * share * math.prod(variable.shape) * (part == "language")

    def _text(self, tokens: int, supervised: int) -> float:
        language, cost = self._config.language, self._a_token
        a_causal_pair = 6 * language.pattern.count(ATTENTION) * language.query_heads * language.head_size
        return tokens * (cost["language"] + tokens * a_causal_pair) + supervised * cost["head"]

    def _sound(self, tokens: int) -> float:
        return tokens * (self._a_token["audio"] + self._a_token["audio_projector"])

    def _pictures(self, patches: int, patches_seen: int) -> float:
        if not (vision := self._config.vision):
            return 0
        a_pair = 4 * (2 * self._passes["vision"] - 1) * vision.depth * vision.width
        a_patch = self._a_token["vision"] + self._a_token["vision_projector"] / PATCHES_PER_TOKEN
        return patches * (a_patch + patches_seen * a_pair)

    def __call__(self, examples: Iterable[Example]) -> float:
        total = 0.0
        for example in examples:
            total += self._text(len(example), int(example.loss_mask.sum()))
            for span in example.spans:
                patches = span.tokens * PATCHES_PER_TOKEN
                total += self._sound(span.tokens) if isinstance(span.item, Clip) else self._pictures(patches, patches)
        return total

    def of_full_row(self, bucket: Bucket) -> float:
        """One document, supervised throughout, with the largest pictures."""
        longest = self._config.vision.longest_item if self._config.vision else 0
        pictures = self._pictures(bucket.patches, min(bucket.patches, longest))
        return (
            self._text(bucket.tokens, bucket.tokens) + pictures + self._sound(bucket.audio_frames // FRAMES_PER_TOKEN)
        )
