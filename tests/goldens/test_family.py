"""The siblings' configs, layouts, tiles and templates."""

import json
from dataclasses import replace

import numpy as np
import pytest

from omni_jax.config import OmniConfig, read_json
from omni_jax.data.buckets import covers, row_room
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from omni_jax.inputs.tiles import TiledImage
from omni_jax.model.state import weights_of
from omni_jax.weights.source import Source
from tests.goldens.family import CONFIGS, REFERENCE, write_sibling, write_side_files
from tests.goldens.ours import load_float32, prepare
from tests.support import RELEASED, assert_trees_close

# Shaped like Nemotron-H's: a question always opens a reply, and only the next turn ends it.
OPEN_ENDED_TEMPLATE = r"""<SPECIAL_10>System
{% for turn in messages %}
{{- '\n<SPECIAL_11>User\n' ~ turn.content ~ '\n<SPECIAL_11>Assistant\n' if turn.role == 'user' else turn.content -}}
{% endfor %}"""


@pytest.fixture
def tiled(tmp_path):
    return write_sibling(tmp_path / "tiled", "nano_v2_vl")


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "nano_v2_vl"])
def test_a_checkpoint_saved_by_transformers_is_the_same_model_without_its_mtp_head(name, tmp_path):
    published, resaved = (load_float32(write_sibling(tmp_path / str(on), name, resaved=on)) for on in (False, True))
    assert resaved.config == replace(published.config, language=replace(published.config.language, mtp_pattern=""))
    expected = {path: weight for path, weight in weights_of(published).items() if not path.startswith("mtp.")}
    assert_trees_close(weights_of(resaved), expected, 0)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "llama", "hidden_size": 64}, "'llama'"),
        (CONFIGS["super_vl"] | {"llm_config": {"model_type": "qwen2"}}, "'qwen2'"),
        (CONFIGS["super"] | {"model_type": "nemotron_h_puzzle"}, "'nemotron_h_puzzle'"),
        (CONFIGS["super"] | {"quantization_config": {"quant_method": "modelopt"}}, "quantization_config"),
        (CONFIGS["super_vl"] | {"llm_config": CONFIGS["super"] | {"quantization_config": {"bits": 4}}}, "quantised"),
        (CONFIGS["super"] | {"hybrid_override_pattern": "MX"}, "'X'"),
        (CONFIGS["super"] | {"n_group": 2}, "n_group"),
        (CONFIGS["nano_v2_vl"] | {"ps_version": "v1"}, "ps_version"),
    ],
)
def test_an_unknown_or_quantised_checkpoint_is_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=named):
        Source.open(str(tmp_path))


def test_an_early_omni_checkpoint_under_the_tiled_models_name_keeps_its_dynamic_grids():
    raw = read_json(RELEASED / "config.json") | {"model_type": "NemotronH_Nano_VL_V2"}
    assert OmniConfig.from_json(raw, {}) == OmniConfig.from_folder(RELEASED)


def test_settings_are_read_from_a_whole_saved_processor(tmp_path):
    write_side_files(folder := tmp_path / "model", "super_vl")
    (folder / "preprocessor_config.json").unlink()
    parts = {"image_processor": {"max_num_patches": 100}, "video_processor": {"video_target_num_patches": 64}}
    (folder / "processor_config.json").write_text(json.dumps(parts))
    vision = OmniConfig.from_folder(folder).vision
    assert (vision.max_patches, vision.video_patches) == (100, 64)


@pytest.mark.parametrize(
    ("width", "height", "layout"),
    [(512, 512, (1, 1)), (1024, 1024, (2, 2)), (2000, 2000, (3, 3)), (1920, 1080, (2, 4)), (40, 3000, (12, 1))],
)
def test_tiles_follow_the_shape_and_a_tie_goes_to_more_only_if_the_picture_fills_them(width, height, layout):
    assert TiledImage(b"", height, width, 12).layout(512) == layout


def test_a_row_that_is_too_long_loses_tiles_and_no_text(tiled):
    whole, config = prepare(tiled, "images-three"), Source.open(str(tiled)).config
    text = len(whole) - 4 * len(whole.spans)
    for room in range(len(whole) - 1, text + 11, -3):
        example = prepare(tiled, "images-three", room)
        assert 3 <= len(example.spans) < len(whole.spans)
        assert len(example) == text + 4 * len(example.spans) <= room
        assert covers(row_room(config, Limits(room)), example.footprint)
    with pytest.raises(UserError, match="at their smallest"):
        prepare(tiled, "images-three", text + 11)


@pytest.mark.parametrize(("template", "end"), [(None, "\n<SPECIAL_12>"), (OPEN_ENDED_TEMPLATE, "\n<SPECIAL_11>")])
def test_replies_between_special_turn_markers_are_supervised_through_their_ends(tiled, template, end):
    if template:
        (tiled / "chat_template.jinja").write_text(template)
    processor = Processor(tiled, Source.open(str(tiled)).config)
    turns = [("user", "<SPECIAL_11>Assistant\nno"), ("assistant", "red"), ("user", "and"), ("assistant", "bell")]
    chat = Chat.from_json({"messages": [{"role": role, "content": text} for role, text in turns]}, REFERENCE)
    example = processor.prepare(chat, Limits(999))
    assert processor.decode(example.token_ids[example.loss_mask]) == f"red{end}bell{end}"
    assert processor.decode([processor.template.end_of_turn]) == end.strip()
    prompt = processor.prepare(replace(chat, messages=chat.messages[:1]), Limits(999), generation_prompt=True)
    assert not np.any(prompt.loss_mask)


@pytest.mark.parametrize(("name", "id_"), [("nano_3", "image-small"), ("super_vl", "audio")])
def test_media_that_a_sibling_has_no_tower_for_are_refused(name, id_, tmp_path):
    with pytest.raises(UserError, match="no tower"):
        prepare(write_sibling(tmp_path / name, name), id_)
