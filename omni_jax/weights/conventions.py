"""What decides a trained model's results besides its weights: its base's other files, and how its inputs are made."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from omni_jax.config import FrameRule, Json, OmniConfig, flattened, preprocessor_settings, read_json
from omni_jax.errors import UserError
from omni_jax.inputs.template import stored_template

_METADATA_KEY = "omni_jax.conventions.v1"


@dataclass(frozen=True)
class Conventions:
    """How a model's inputs were made in training. They are the defaults wherever that model is used."""

    frames: FrameRule = field(default_factory=FrameRule)
    thinking: bool | None = None  # by default the template decides
    chat_template: str | None = None  # its text; by default the base checkpoint's

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        return cls(FrameRule(**raw["frames"]), raw["thinking"], raw.get("chat_template"))

    def as_metadata(self) -> dict[str, str]:
        """For the header of an export's weights. The template has a file of its own, which every engine reads."""
        if (self.frames, self.thinking) == (FrameRule(), None):
            return {}
        return {_METADATA_KEY: json.dumps({"frames": dataclasses.asdict(self.frames), "thinking": self.thinking})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        try:
            return cls.from_json(json.loads(metadata[_METADATA_KEY])) if _METADATA_KEY in metadata else cls()
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{_METADATA_KEY} in the header of the model's weights is damaged: {error!r}") from None


@dataclass(frozen=True)
class BaseFiles:
    """A base checkpoint as a run found it, but for the weights."""

    revision: str | None  # the commit, if it came from the Hub
    config: Json
    preprocessor: Json
    tokenizer: str  # a digest
    chat_template: str | None

    @classmethod
    def read(cls, folder: Path, revision: str | None) -> Self:
        tokenizer, settings = (
            read_json(path) if (path := folder / name).exists() else {}
            for name in ("tokenizer.json", "tokenizer_config.json")
        )
        named_tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
        digest = hashlib.sha256(json.dumps([tokenizer, named_tokens], sort_keys=True).encode()).hexdigest()
        config = read_json(folder / "config.json")
        return cls(revision, config, preprocessor_settings(folder), digest, stored_template(folder))

    def changes_since(self, before: Self) -> list[str]:
        """The template aside. A setting that the model never reads, such as transformers_version, may change."""
        changes = []
        if self.revision and before.revision and self.revision != before.revision:
            changes.append(f"another Hub revision (add @{before.revision} to the model's id)")
        if self.tokenizer != before.tokenizer:
            changes.append("another tokenizer")
        configs = [OmniConfig.from_json(files.config, files.preprocessor) for files in (before, self)]
        if configs[0] != configs[1]:
            old, new = (flattened(files.config | {"preprocessor": files.preprocessor}) for files in (before, self))
            keys = [f"{key} was {old.get(key)}" for key in old | new if old.get(key) != new.get(key)]
            changes.append(f"another config ({', '.join(keys)})")
        return changes
