"""transformers and PEFT load what we export, and we load what PEFT saves."""

from dataclasses import replace

import pytest

from omni_jax.api.export import ExportSettings, export
from omni_jax.weights.lora import Lora
from tests.goldens.family import write_sibling
from tests.goldens.ours import assert_same_scores, scores
from tests.support import CHECKPOINT, on_mesh
from tests.weights.runs import EVERY_LAYER, write_run

pytestmark = pytest.mark.slow

MEDIA, TEXT = ["video-audio", "image-small"], ["text-turns"]
# On the ViT, q and v get different `a` factors, which the one qkv layer here has to hold side by side.
THEIR_SETTINGS = {
    "r": 2,
    "lora_alpha": 1,
    "target_modules": ["q_proj", "v_proj", "in_proj", "linear_2"],
    "target_parameters": ["experts.down_proj", "experts.up_proj"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, ask_peer):
    """For each case, our scores and theirs."""
    root, jobs, ours = tmp_path_factory.mktemp("consumers"), {}, {}
    text_only = write_sibling(root / "super", "super")
    runs = {
        "omni": (CHECKPOINT, EVERY_LAYER, MEDIA, ("hf", "peft")),
        "text": (text_only, Lora(2), TEXT, ("hf", "peft")),
        "experts": (text_only, Lora(2, targets=("mixer.experts.*.up_proj",)), TEXT, ("peft",)),
        "full": (CHECKPOINT, None, TEXT, ("hf",)),
    }
    with on_mesh():
        for name, (base, lora, ids, formats) in runs.items():
            run = write_run(root / name, base, lora)
            expected = scores(run, ids)
            for format_ in formats:
                case = f"{name}-{format_}"
                settings = ExportSettings(model=str(run), output=str(root / case), format=format_, dtype="float32")
                export(replace(settings, adapter_layout="transformers") if format_ == "peft" else settings)
                jobs[case] = ("score_checkpoint" if format_ == "hf" else "score_adapter", root / case, ids)
                ours[case] = expected
        theirs = ask_peer(**jobs, theirs=("make_adapter", CHECKPOINT, root / "theirs", THEIR_SETTINGS, MEDIA))
        ours["theirs"] = scores(root / "theirs", MEDIA)
    return {case: (ours[case], theirs[case]) for case in ours}


@pytest.mark.parametrize("run", ["omni", "text", "full"])
def test_transformers_reproduces_a_run_from_its_export(results, run):
    assert_same_scores(*results[f"{run}-hf"])


@pytest.mark.parametrize("run", ["omni", "text", "experts"])
def test_peft_consumes_every_tensor_of_an_adapter_and_reproduces_its_run(results, run):
    assert_same_scores(*results[f"{run}-peft"])


def test_an_adapter_made_by_peft_scores_as_it_does_there(results):
    assert_same_scores(*results["theirs"])
