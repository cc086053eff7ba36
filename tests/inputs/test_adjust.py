"""Fitting an example to a row never cuts it."""

from dataclasses import replace

import numpy as np
import pytest

from omni_jax.errors import UserError
from omni_jax.inputs.example import Limits, Still, Tubelet, count_tokens
from tests.inputs.media import CONFIG, prepare, processor, row, write_image, write_video


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adjust")
    images = [write_image(folder / "a.png", 250, 250), write_image(folder / "b.png", 250, 125)]
    return row(image=images, video=write_video(folder / "a.mkv", 7), audio="media/20.wav")


def items(example, kind):
    return [span.item for span in example.spans if isinstance(span.item, kind)]


def test_an_example_that_just_fits_is_unchanged(chat):
    whole = prepare(chat)
    size = whole.footprint
    assert prepare(chat, Limits(size.tokens, size.patches, size.audio_frames)).spans == whole.spans


def test_no_limit_cuts_through_media_or_the_reply(chat):
    whole, refused, thinned = prepare(chat), [], False
    for tokens in range(len(whole) - 1, 60, -7):
        try:
            example = prepare(chat, Limits(tokens))
        except UserError as error:
            assert f"room for {tokens}" in str(error)
            refused.append(tokens)
            continue
        assert not refused and len(example) <= tokens
        np.testing.assert_array_equal(example.token_ids[example.loss_mask], whole.token_ids[whole.loss_mask])
        assert example.spans[-1].item == whole.spans[-1].item
        for span in example.spans:
            assert span.tokens == count_tokens(span.item)
            assert example.token_ids[[span.start - 1, span.start + span.tokens]].tolist() in ([19, 20], [28, 29])
        if len(items(example, Tubelet)) < 4:
            thinned = True
            assert all(image.grid.patches <= CONFIG.vision.min_patches for image in items(example, Still))
    assert refused and thinned


def test_images_shrink_together_and_no_more_than_needed(chat):
    whole = prepare(chat)
    example = prepare(chat, Limits(len(whole) - 40))
    shares = [a.grid.patches / b.grid.patches for a, b in zip(items(example, Still), items(whole, Still), strict=True)]
    assert all(0.4 < share < 0.7 for share in shares)
    assert len(whole) - 52 < len(example)


def test_patch_and_audio_limits_hold(chat):
    assert 300 < prepare(chat, Limits(1000, patches=400)).footprint.patches <= 400
    with pytest.raises(UserError, match="144 audio frames, but a row has room for 100"):
        prepare(chat, Limits(1000, audio_frames=100))


def test_image_tokens_do_not_depend_on_the_audio_tower(chat):
    deaf = processor(replace(CONFIG, audio=None))
    pictures = row(image=["media/4.png", "media/5.png"], video="media/35.mkv")
    np.testing.assert_array_equal(prepare(pictures, using=deaf).token_ids, prepare(pictures).token_ids)
    with pytest.raises(UserError, match="audio input, but this model has no tower"):
        prepare(chat, using=deaf)
