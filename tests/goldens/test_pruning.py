"""Video pruning against transformers. `late-motion` has eight frames, of which only the last two move."""

import numpy as np
import pytest

from omni_jax.api.generate import GenerateSettings, generate_replies
from omni_jax.sharding import MeshShape
from tests.goldens.family import read_golden
from tests.goldens.ours import TOLERANCE, assert_same_scores, scores, write_chats
from tests.support import CHECKPOINT

GOLDEN = read_golden("pruning")


@pytest.mark.slow
@pytest.mark.parametrize("rate", [pytest.param("0.5", marks=pytest.mark.rehearsal), "0.7"])
def test_pruned_videos_packed_in_one_row_score_as_in_transformers(rate):
    assert_same_scores(scores(CHECKPOINT, GOLDEN[rate], video_pruning=float(rate)), GOLDEN[rate])


@pytest.mark.rehearsal
def test_pruned_videos_packed_in_one_row_score_alike_on_a_mesh():
    assert_same_scores(scores(CHECKPOINT, GOLDEN["0.5"], video_pruning=0.5, mesh=MeshShape(1, 2, 2)), GOLDEN["0.5"])


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["0.5", "0.7"])
def test_greedy_replies_to_pruned_videos_in_small_chunks_match_transformers(rate, tmp_path):
    data = write_chats(tmp_path, GOLDEN[rate], prompts=True)
    settings = GenerateSettings(
        model=str(CHECKPOINT), data=data, video_pruning=float(rate), temperature=0, max_new_tokens=8, prefill_chunk=7
    )
    for id_, row in zip(GOLDEN[rate], generate_replies(settings), strict=True):
        expected = GOLDEN[rate][id_]["greedy"]
        count = len(expected["token_ids"])
        assert row["token_ids"][:count] == expected["token_ids"], id_
        np.testing.assert_allclose(row["logprobs"][:count], expected["logprobs"], rtol=0, atol=TOLERANCE, err_msg=id_)
