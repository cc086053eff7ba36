import numpy as np
import pytest

from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.config import OmniConfig
from omni_jax.inputs.example import Example
from omni_jax.model.omni import Omni
from omni_jax.model.state import weights_of
from omni_jax.train.flops import FlopCounter
from tests.support import RELEASED, text_chats, write_jsonl


@pytest.mark.parametrize("tokens", [4096, 65536])
@pytest.mark.parametrize("trained", [True, False])
def test_the_released_models_arithmetic_is_that_worked_by_hand(tokens, trained):
    mamba, attention = 2688 * (10304 + 4096), 2688 * 2 * (4096 + 256)
    experts = 2688 * (6 * 2 * 1856 + 2 * 3712 + 128)
    weights = 23 * mamba + 6 * attention + 23 * experts + 2688 * 131072 / 2  # half the tokens reach the head
    scores = 6 * 2 * 4096 * tokens / 2  # six layers, two products, and half of the pairs
    model = Omni(OmniConfig.from_folder(RELEASED))
    example = Example(0, np.zeros(tokens, np.int32), np.arange(tokens) % 2 == 0)
    counted = FlopCounter(model, weights_of(model) if trained else ())([example])
    assert counted == pytest.approx(tokens * ((6 if trained else 4) * weights + 6 * scores))


def test_mfu_is_the_rate_of_arithmetic_over_the_chips_peak(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_jax.train.loop.peak_flops", lambda mesh: 1e6)
    monkeypatch.setattr(FlopCounter, "__call__", lambda self, examples: 10 * sum(map(len, examples)))
    data = write_jsonl(tmp_path / "chats.jsonl", text_chats(22))
    sizes = {"steps": 2, "seq_len": 64, "batch_size": 4}
    for line in fine_tune(TrainSettings(model=small_model, data=str(data), output=str(tmp_path / "run"), **sizes)):
        assert line["mfu"] == pytest.approx(line["tokens_per_second"] * 10 / 1e6)
