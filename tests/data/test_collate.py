from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest

from omni_jax.batch import NO_MEDIA, Bucket
from omni_jax.data import lazy
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import batch_shapes, collate, place
from omni_jax.errors import UserError
from omni_jax.inputs.audio import read_clips
from omni_jax.inputs.example import Clip, Example, Limits
from omni_jax.sharding import MeshShape, batch_shardings, make_mesh
from tests.inputs.media import CONFIG, prepare, row, write_wav
from tests.support import CHATS, read_jsonl


@pytest.fixture(scope="module")
def reference():
    return [prepare(chat) for chat in read_jsonl(CHATS)]


@pytest.fixture
def decoded(monkeypatch):
    counts, read = Counter(), lazy.read_items
    monkeypatch.setattr(lazy, "read_items", lambda items, config: counts.update(items) or read(items, config))
    return counts


def collated(rows):
    return collate(rows, bucket_for(rows), CONFIG)


def seen_by_document(batch, row, segment):
    """Everything that the model reads for one document: its tokens, and each placeholder's whole media segment."""
    own = batch.segment_ids[row] == segment
    seen = [batch.token_ids[row, own], batch.targets[row, own], batch.loss_mask[row, own]]
    for tower, unit in ((batch.patches, 4), (batch.sounds, 8)):
        if tower is None:
            continue
        outputs, segments = tower.output_index[row, own], tower.segment_ids[row].ravel()
        if tower is batch.patches:
            pixels = np.asarray(tower.pixels)[row]
            pixels = np.pad(pixels, ((0, 0), (0, 1536 - pixels.shape[1])))
            arrays = [pixels, tower.positions[row], tower.prefix_index[row], tower.is_video[row]]
        else:
            arrays = [np.asarray(tower.mel)[row].reshape(len(segments), -1)]
        for at in np.flatnonzero(outputs != NO_MEDIA):
            slots = np.flatnonzero(segments == segments[outputs[at] * unit])
            seen += [at, outputs[at] * unit - slots[0], *(array[slots] for array in arrays)]
    return seen


@pytest.mark.parametrize("per_row", [1, 4])
def test_a_document_in_a_batch_equals_itself_alone(reference, per_row):
    shrunk = prepare(row(image=["media/4.png", "media/5.png", "media/15.png"]), Limits(80))
    examples = [*reference[::2], shrunk, *reference[1::2]]
    rows = [examples[at : at + per_row] for at in range(0, len(examples), per_row)]
    batch = collated(rows)
    for at, example in enumerate(examples):
        alone = seen_by_document(collated([[example]]), 0, 1)
        np.testing.assert_equal(seen_by_document(batch, at // per_row, at % per_row + 1), alone)


def test_the_bucket_follows_adjusted_lengths():
    chats = [row(), row(image="media/0.png"), row(image=["media/4.png"] * 3)]
    assert len(prepare(chats[2])) > 192
    assert collated([[prepare(chat, Limits(64))] for chat in chats]).token_ids.shape == (3, 64)


def test_padding_is_known_from_segments_not_from_token_values():
    first = Example("a", np.array([0, 5, 11, 0, 11], np.int32), np.array([0, 1, 1, 0, 1], bool))
    second = Example("b", np.array([11, 0], np.int32), np.array([1, 1], bool))
    batch = collate([[first, second], []], Bucket(8), CONFIG)
    assert batch.segment_ids.tolist() == [[1, 1, 1, 1, 1, 2, 2, 0], [0] * 8]
    assert batch.loss_mask.tolist() == [[1, 1, 0, 1, 0, 1, 0, 0], [0] * 8]
    assert batch.targets[batch.loss_mask].tolist() == [5, 11, 11, 0]


def test_an_image_is_padding_then_prefix_then_squares(reference):
    example = reference[3]  # 4 x 4 patches
    patches = collated([[example]]).patches
    assert patches.segment_ids[0, :29].tolist() == [0] * 2 + [1] * 26 + [0]
    assert patches.prefix_index[0, :13].tolist() == [NO_MEDIA] * 2 + [*range(10), NO_MEDIA]
    assert patches.positions[0, 12:17].tolist() == [[0, 0, 4], [0, 1, 4], [1, 0, 4], [1, 1, 4], [0, 2, 4]]
    assert patches.output_index[0, : len(example)][example.token_ids == 18].tolist() == [3, 4, 5, 6]


def test_clips_keep_a_gap_and_never_cross_lanes(tmp_path):
    lengths = (1280, 1440, 500_000, 400_000, 160_000)
    examples = [prepare(row(audio=write_wav(tmp_path / f"{samples}.wav", samples))) for samples in lengths]
    sounds = collated([examples]).sounds
    clips = [span.item for example in examples for span in example.spans if isinstance(span.item, Clip)]
    starts = []
    for segment, clip in enumerate(clips, 1):
        _, lanes, frames = np.nonzero(own := sounds.segment_ids == segment)
        starts.append((*set(lanes), frames[0]))
        np.testing.assert_array_equal(np.asarray(sounds.mel)[own], read_clips([clip], 128)[0])
    assert starts == [(0, 0), (0, 16), (1, 0), (2, 0), (2, 136), (3, 0)]
    assert not np.asarray(sounds.mel)[sounds.segment_ids == 0].any()


def test_count_errors_that_cancel_are_caught_per_item(reference):
    example = reference[6]
    first, second, third = example.spans
    spans = (replace(first, tokens=first.tokens + 4), replace(second, tokens=second.tokens - 4), third)
    with pytest.raises(
        UserError, match=f"'images-three' has {first.tokens + 4} placeholders .* {first.tokens} outputs"
    ):
        collated([[replace(example, spans=spans)]])


def test_rows_too_large_for_the_bucket_are_refused(reference):
    with pytest.raises(UserError, match="does not fit"):
        collate([[reference[9]]], replace(bucket_for([[reference[9]]]), video=False), CONFIG)


def test_a_slice_decodes_only_what_it_overlaps(reference, decoded):
    pixels = collated([[reference[6]], [reference[9]]]).patches.pixels
    assert not decoded
    part = pixels[0:1, 5:20]
    assert list(decoded) == [reference[6].spans[0].item]
    np.testing.assert_array_equal(part, np.asarray(pixels)[0:1, 5:20])


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 2), (1, 1, 4), (4, 1, 1)])
def test_placing_keeps_values_and_decodes_each_item_once(reference, decoded, sizes):
    rows, mesh = [reference[::2], reference[1::2]], make_mesh(MeshShape(*sizes))
    batch = place(collated(rows), mesh)
    assert decoded == Counter(span.item for example in reference for span in example.spans)
    jax.tree.map(np.testing.assert_array_equal, batch, collated(rows))
    shapes = batch_shapes(CONFIG, 2, bucket_for(rows))
    assert jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), batch) == shapes
    with jax.set_mesh(mesh):
        assert jax.tree.map(lambda array: array.sharding, batch) == batch_shardings(shapes, mesh)
