"""A span of a file gives what that span would give as a file of its own."""

from dataclasses import replace

import av
import numpy as np
import pytest

from omni_jax.config import FrameRule
from omni_jax.errors import UserError
from omni_jax.inputs.audio import audio_clips, read_audio, read_clips
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Clip
from omni_jax.inputs.mel import log_mel
from omni_jax.inputs.source import AUDIO, VIDEO, Media
from tests.data.forms import assert_same_inputs, model_inputs
from tests.inputs.media import CONFIG, ROOMY, processor, write_video, write_wav
from tests.inputs.test_saved_media import add_sound, write_sound


def prepared(media, **choices):
    chat = Chat(0, ({"role": "user", "content": [{"type": media.kind}]},), (media,))
    return processor(replace(CONFIG, **choices)).prepare(chat, ROOMY, generation_prompt=True)


def noise(samples):
    return np.random.default_rng(0).integers(-9000, 9000, samples).astype(np.float32) / 2**15


def write_pictures(path, pictures, rate, sound=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=rate, width=16, height=16, pix_fmt="bgr0", options={"g": "7"})
        packets = [] if sound is None else add_sound(container, sound, "flac")
        for picture in pictures:
            packets += stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24"))
        container.mux([*packets, *stream.encode(None)])
    return path


PICTURES = np.random.default_rng(0).integers(0, 256, (120, 16, 16, 3), np.uint8)


@pytest.mark.parametrize(("start", "end", "shown"), [(2, 3.5, slice(60, 105)), (2.5, None, slice(75, None))])
def test_a_videos_span_equals_the_cut(tmp_path, start, end, shown):
    whole, cut = (
        write_pictures(tmp_path / "a.mkv", PICTURES, 30),
        write_pictures(tmp_path / "b.mkv", PICTURES[shown], 30),
    )
    assert_same_inputs(prepared(Media(VIDEO, whole, start, end)), model_inputs(prepared(Media(VIDEO, cut))))


def test_a_span_between_two_frames_shows_the_earlier(tmp_path):
    (span,) = prepared(Media(VIDEO, write_video(tmp_path / "a.mkv", 4), 0.6, 0.9)).spans
    assert {frame.timestamp for frame in span.item.frames} == {500}


def test_a_videos_span_holds_for_its_sound_which_may_end_early(tmp_path):
    path = write_pictures(tmp_path / "a.mkv", PICTURES[:8], 2, noise(32_000))
    for start, end, expected in ((1, 1.5, [(16_000, 8000)]), (1, 4, [(16_000, 16_000)]), (3, 4, [])):
        items = [span.item for span in prepared(Media(VIDEO, path, start, end), video_sound=True).spans]
        assert [(item.start, item.samples) for item in items if isinstance(item, Clip)] == expected


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.wav", "pcm_s24le"), ("a.flac", "flac"), ("a.mp3", "mp3")]
)
def test_spans_of_a_sound_equal_slices_of_the_whole(tmp_path, name, codec, rate):
    path = write_sound(tmp_path / name, noise(5 * rate), codec, rate)
    whole, spans = read_audio(path), [(3.25, 4.5), (0.1, 0.5), (3, 4), (4, 5)]
    clips = [clip for span in spans for clip in audio_clips(path, *span)]
    for (start, end), mel in zip(spans, read_clips(clips, 16), strict=True):
        np.testing.assert_allclose(mel, log_mel(whole[round(start * 16_000) : round(end * 16_000)], 16), atol=1e-3)


def test_a_long_span_is_cut_into_clips_from_its_start(tmp_path):
    clips = audio_clips(write_wav(tmp_path / "a.wav", 40 * 16_000), 5, 36)
    assert [(clip.start, clip.samples) for clip in clips] == [(80_000, 480_000), (560_000, 16_000)]


@pytest.mark.parametrize(("start", "end"), [(2, None), (1, 5), (1e300, None)])
def test_a_span_past_the_end_is_refused(tmp_path, start, end):
    files = {AUDIO: write_wav(tmp_path / "a.wav", 32_000), VIDEO: write_video(tmp_path / "a.mkv", 4)}
    for kind, path in files.items():
        with pytest.raises(UserError, match=r"lasts 2\.00 s"):
            prepared(Media(kind, path, start, end))


@pytest.mark.parametrize(("rate", "most"), [(None, 256), (1, 256), (None, 3)])
def test_a_list_of_pictures_equals_a_video_of_them(tmp_path, rate, most):
    files = tuple(tmp_path / f"{number}.png" for number in range(5))
    for picture, file in zip(PICTURES, files, strict=False):
        av.VideoFrame.from_ndarray(picture, "rgb24").to_image().save(file)
    listed, rule = Media(VIDEO, files[0], frames=files, frame_rate=rate), FrameRule(most=most)
    video = Media(VIDEO, write_pictures(tmp_path / "a.mkv", PICTURES[:5], rate or 2))
    assert_same_inputs(prepared(listed, frames=rule), model_inputs(prepared(video, frames=rule)))
    files[3].write_text("no picture")
    with pytest.raises(UserError, match=r"3\.png"):
        prepared(listed)
