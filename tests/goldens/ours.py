"""omni_jax's side of the comparisons with transformers."""

import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from omni_jax.api.score import ScoreSettings, score
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import collate, place
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of, with_weights
from omni_jax.weights.source import Source
from tests.goldens.family import REFERENCE, read_chats
from tests.support import write_jsonl

CHATS = read_chats()
TOLERANCE = 2e-3


def write_chats(folder, ids, *, prompts=False):
    def located(part):
        return part if part["type"] == "text" else part | {part["type"]: str(REFERENCE / part[part["type"]])}

    def messages(id_):
        turns = CHATS[id_][:-1] if prompts else CHATS[id_]
        return [t if isinstance(t["content"], str) else t | {"content": [*map(located, t["content"])]} for t in turns]

    return str(write_jsonl(Path(folder, "chats.jsonl"), [{"id": id_, "messages": messages(id_)} for id_ in ids]))


def scores(model, ids, **settings):
    """By id, from one packed row, so that a model compiles once."""
    with tempfile.TemporaryDirectory() as folder:
        settings = ScoreSettings(model=str(model), data=write_chats(folder, ids), batch_size=1, **settings)
        return {row["id"]: row for row in score(settings)}


def assert_same_scores(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    for id_, row in expected.items():
        assert actual[id_]["token_ids"] == row["token_ids"], id_
        np.testing.assert_allclose(
            actual[id_]["logprobs"][1:], row["logprobs"][1:], rtol=0, atol=tolerance, equal_nan=False, err_msg=id_
        )


def largest_gap(first, second):
    return np.abs(np.subtract(first["logprobs"][1:], second["logprobs"][1:])).max()


def load_float32(folder, lora=None, execution=None):
    source = Source.open(str(folder))
    model = source.build(execution or Execution(), lora)
    return with_weights(model, source.read(source.targets(model, jax.sharding.get_mesh(), weights_of(model))))


def prepare(folder, id_, tokens=4096):
    processor = Processor(folder, Source.open(str(folder)).config)
    return processor.prepare(Chat.from_json({"id": id_, "messages": CHATS[id_]}, REFERENCE), Limits(tokens))


def batch_of(folder, rows, mel_frames=None):
    """`rows` lists each row's chats by id. `mel_frames` stand in for our own features."""
    examples = [[prepare(folder, id_) for id_ in row] for row in rows]
    batch = collate(examples, bucket_for(examples), Source.open(str(folder)).config)
    if mel_frames is not None:
        mel = np.zeros(batch.sounds.mel.shape, np.float32)
        mel[batch.sounds.segment_ids > 0] = mel_frames
        batch = replace(batch, sounds=replace(batch.sounds, mel=mel))
    return place(batch, jax.sharding.get_mesh())
