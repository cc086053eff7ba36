import json
import shutil

import numpy as np
import pytest

from launch import score as command
from omni_jax.api.score import ScoreSettings, score
from omni_jax.train.scoring import Scored
from tests.support import CHATS, CHECKPOINT, REFERENCE, read_jsonl, write_jsonl


def test_the_reference_chats_score_as_in_transformers(tmp_path):
    command.main(["--model", str(CHECKPOINT), "--data", str(CHATS), "--output", str(tmp_path / "scores.jsonl")])
    for row, expected in zip(
        read_jsonl(tmp_path / "scores.jsonl"), read_jsonl(REFERENCE / "expected.jsonl"), strict=True
    ):
        assert (row["id"], row["token_ids"], row["logprobs"][0]) == (expected["id"], expected["token_ids"], None)
        np.testing.assert_allclose(row["logprobs"][1:], expected["logprobs"][1:], atol=2e-3, rtol=0)
        assert row["loss_mask"][-2:] == [1, 0]  # the end of turn, which is also this tokenizer's padding


@pytest.mark.slow
def test_rows_with_none_one_and_three_images_score_as_alone_when_one_must_shrink(small_model, tmp_path):
    def chat(*names):
        images = [{"type": "image", "image": str(REFERENCE / "media" / f"{name}.png")} for name in names]
        return {"messages": [{"role": "user", "content": [*images, "Which?"]}, {"role": "assistant", "content": "red"}]}

    def scores(rows, **settings):
        data = str(write_jsonl(tmp_path / "chats.jsonl", rows))
        return list(score(ScoreSettings(model=small_model, data=data, batch_size=3, **settings)))

    chats = [chat(), chat(0), chat(4, 15, 16)]
    limit = len(scores(chats)[2]["token_ids"]) - 4
    alone = [scores([row], seq_len=limit)[0] for row in chats]
    assert len(alone[2]["token_ids"]) <= limit
    for packing in (False, True):
        for row, expected in zip(scores(chats * 2, seq_len=limit, packing=packing), alone * 2, strict=True):
            assert row["token_ids"] == expected["token_ids"]
            np.testing.assert_allclose(row["logprobs"][1:], expected["logprobs"][1:], atol=1e-5)


@pytest.mark.parametrize(("lengths", "rows"), [([20], 1), ([20] * 9, 8), ([20] * 9 + [9000], 3)])
def test_few_or_long_chats_get_fewer_rows(lengths, rows, small_model, tmp_path, monkeypatch):
    shapes = []

    def note_shape(_, step, **__):
        shapes.append(step.batch.extent)
        return [Scored(example, np.zeros(1), None) for row in step.examples for example in row]

    monkeypatch.setattr("omni_jax.api.score.score_examples", note_shape)
    chats = [{"messages": [{"role": "user", "content": "Q" * length}]} for length in lengths]
    model = shutil.copytree(small_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["llm_config"]["max_position_embeddings"] = 16384
    (model / "config.json").write_text(json.dumps(config))
    list(score(ScoreSettings(model=str(model), data=str(write_jsonl(tmp_path / "chats.jsonl", chats)))))
    assert {count for count, _ in shapes} == {rows}
