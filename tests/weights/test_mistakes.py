"""Settings and checkpoint files that are easy to get slightly wrong."""

import pytest

from omni_jax.config import VisionConfig, read_json
from omni_jax.errors import UserError
from omni_jax.paths import absolute_path
from omni_jax.weights.files import INDEX, weight_files
from omni_jax.weights.lora import Lora
from omni_jax.weights.source import Source
from tests.support import CHECKPOINT, RELEASED


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"targets": ("language",)}, "need --lora.rank"), ({"alpha": 8}, "need"), ({"rank": 2, "alpha": 0}, "above 0")],
)
def test_adapter_settings_that_would_do_nothing_are_refused(fields, cause):
    with pytest.raises(UserError, match=cause):
        Lora(**fields)


def test_a_path_serves_as_well_as_a_string():
    assert Source.open(CHECKPOINT) == Source.open(str(CHECKPOINT))
    assert absolute_path(CHECKPOINT) == absolute_path(str(CHECKPOINT))


def test_an_index_without_a_map_is_refused_by_name(tmp_path):
    (tmp_path / INDEX).write_text("{}")
    with pytest.raises(UserError, match=r"index\.json has no `weight_map`"):
        weight_files(tmp_path)


@pytest.mark.parametrize("text", ["[" * 2000 + "]" * 2000, "[" * 10**6, "[]", "", '{"llm_config": 3}'], ids=len)
def test_a_config_that_is_no_config_is_refused_by_name(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"config\.json"):
        Source.open(tmp_path)


def test_an_unknown_vit_needs_only_its_sizes():
    raw = read_json(RELEASED / "config.json")
    raw["vision_config"]["args"]["model"] = "vit_other"
    with pytest.raises(UserError, match=r"'vit_other'; state .*num_hidden_layers"):
        VisionConfig.from_json(raw, {})
    raw["vision_config"] |= {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = VisionConfig.from_json(raw, {})
    assert (vision.width, vision.depth, vision.heads) == (96, 3, 2)
