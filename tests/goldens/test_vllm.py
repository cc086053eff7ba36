"""What is trained on is what is served: prompt ids against those of vLLM's own processor. See generate_vllm.py."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from omni_jax.config import FrameRule
from tests.goldens.vllm_prompts import as_runs, write_prompts
from tests.inputs.media import RELEASED_CONFIG, prepare, processor

GOLDEN = json.loads(Path(__file__).with_name("vllm.json").read_text())["prompts"]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    written = write_prompts(tmp_path_factory.mktemp("vllm"))
    assert written.keys() == GOLDEN.keys()
    return written


@pytest.mark.parametrize("name", GOLDEN)
def test_prompt_ids_equal_vllms(prompts, name):
    row, fps, most = prompts[name]
    using = processor(replace(RELEASED_CONFIG, frames=FrameRule(fps, most)))
    assert as_runs(prepare(row, using=using, generation_prompt=True).token_ids.tolist()) == GOLDEN[name]
