import pytest

from omni_jax.api.train import TrainSettings, fine_tune
from tests.support import compiles, random_chats, write_jsonl


@pytest.mark.slow
def test_random_sizes_and_modalities_compile_the_step_at_most_once_a_bucket(small_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("omni_jax.data.buckets._LEAST_WORK", 0)  # or so short a run would get a single bucket
    caplog.set_level("INFO", "omni_jax")
    data = write_jsonl(tmp_path / "chats.jsonl", random_chats(200, tmp_path))
    settings = TrainSettings(
        model=small_model,
        data=str(data),
        output=str(tmp_path / "run"),
        seq_len=317,
        batch_size=2,
        packing=False,
        max_buckets=2,
    )
    with compiles() as names:
        assert len(fine_tune(settings)) == 100
    assert 1 <= sum("train_step" in name for name in names) <= caplog.text.count("Bucket(") == 2
