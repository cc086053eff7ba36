"""Media as people save them: lossless forms change nothing, lossy ones little, and limits are read from headers."""

import struct
import zlib
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from omni_jax.errors import UserError
from omni_jax.inputs import audio, footage, image
from omni_jax.inputs.audio import audio_clips, read_audio
from omni_jax.inputs.example import Clip, Tubelet
from omni_jax.inputs.image import image_size, read_image
from tests.data.forms import assert_same_inputs, model_inputs
from tests.inputs.media import CONFIG, prepare, processor, row, sampled, write_video, write_wav
from tests.inputs.test_image import NOISE, saved
from tests.support import REFERENCE

MEDIA = REFERENCE / "media"


def assert_same(kind, first, second):
    assert_same_inputs(prepare(row(**{kind: first})), model_inputs(prepare(row(**{kind: second}))))


def turned(picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    "form",
    [
        turned,
        lambda picture: saved(picture, "WEBP", lossless=True),
        lambda picture: saved(picture, "BMP"),
        lambda picture: saved(picture, "TIFF", compression="tiff_lzw"),
        lambda picture: saved(picture.convert("RGBA")),
        lambda picture: saved(picture.convert("CMYK"), "TIFF"),
    ],
    ids=["exif", "webp", "bmp", "tiff", "alpha", "cmyk"],
)
def test_a_lossless_image_gives_the_same_pixels(form):
    assert_same("image", form(Image.open(MEDIA / "5.png")), MEDIA / "5.png")


@pytest.mark.parametrize(("mode", "kind"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("LA", "PNG"), ("1", "TIFF")])
def test_palette_and_grey_equal_their_rgb(mode, kind):
    picture = Image.open(MEDIA / "5.png").convert(mode)
    assert_same("image", saved(picture, kind), saved(picture.convert("RGB")))


def test_a_cmyk_jpeg_keeps_its_colour():
    file = saved(Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK"), "JPEG")
    np.testing.assert_allclose(read_image(file)[8, 8], (200, 40, 90), atol=2)


def test_reading_in_strips_changes_nothing(monkeypatch):
    layered = Image.fromarray(np.dstack([NOISE, NOISE[..., 0]]))
    palette = Image.fromarray(NOISE).convert("P")
    files = [turned(layered), saved(palette, transparency=12), saved(Image.fromarray(NOISE[..., 0] * np.uint16(200)))]
    whole = [read_image(file) for file in files]
    monkeypatch.setattr(image, "_STRIP_PIXELS", 330)
    np.testing.assert_array_equal([read_image(file) for file in files], whole)


def add_sound(container, samples, codec, rate=16_000, channels=1):
    """Returns the packets, which can be muxed once every stream has been added."""
    layout = ("mono", "stereo")[channels - 1]
    stream = container.add_stream(codec, rate=rate, layout=layout)
    packets = []
    for start in range(0, len(samples), 1024):
        block = np.repeat(samples[start : start + 1024], channels)
        frame = av.AudioFrame.from_ndarray(block[None], format="flt", layout=layout)
        frame.rate, frame.pts = rate, start
        packets += stream.encode(frame)
    return [*packets, *stream.encode(None)]


def write_sound(path, *sound):
    with av.open(str(path), "w") as container:
        container.mux(add_sound(container, *sound))
    return path


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.flac", "flac"), ("a.m4a", "alac"), ("a.wav", "pcm_f32le"), ("a.wav", "pcm_s24le")]
)
def test_a_lossless_sound_gives_the_same_features(tmp_path, name, codec, channels):
    original = MEDIA / "20.wav"
    assert_same("audio", write_sound(tmp_path / name, read_audio(original), codec, 16_000, channels), original)


@pytest.mark.parametrize(("rate", "channels"), [(32_000, 2), (44_100, 1)])
@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "mp3"), ("a.m4a", "aac")])
def test_a_lossy_sound_keeps_its_length_and_its_timing(tmp_path, name, codec, rate, channels):
    def sweep(rate):
        return (0.4 * np.sin(2 * np.pi * 400 * np.linspace(0, 2, 2 * rate, endpoint=False) ** 2)).astype(np.float32)

    path = write_sound(tmp_path / name, sweep(rate), codec, rate, channels)
    assert [clip.frames for clip in audio_clips(path)] == [200]
    assert np.corrcoef(read_audio(path)[:32_000], sweep(16_000))[0, 1] > 0.99


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "options"),
    [
        ("a.mp4", "libx264rgb", "rgb24", {"qp": "0"}),
        ("a.webm", "libvpx-vp9", "gbrp", {"lossless": "1"}),
        ("a.mov", "png", "rgb24", {}),
    ],
)
@pytest.mark.parametrize("turns", [0, 1])
def test_a_lossless_video_gives_the_same_pixels(tmp_path, name, codec, pixels, options, turns):
    with av.open(str(MEDIA / "35.mkv")) as original, av.open(str(tmp_path / name), "w") as container:
        frames = [np.rot90(frame.to_ndarray(format="rgb24"), -turns).copy() for frame in original.decode()]
        stream = container.add_stream(codec, rate=2, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixels
        stream.set_display_rotation(90 * turns)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    assert_same("video", tmp_path / name, MEDIA / "35.mkv")


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_frames_are_labelled_at_constant_and_variable_rates(tmp_path, name, codec):
    def labels(frames, **timing):
        video = sampled(write_video(tmp_path / name, frames, codec=codec, **timing))
        return [label for label, _ in video.tubelets(CONFIG.vision)]

    assert labels(1) == ["Frame 1 sampled at 0.00 seconds: "]
    assert labels(3)[1:] == ["Frame 3 sampled at 1.00 seconds: "]
    assert labels(3, rate=10, milliseconds=[0, 100, 5000])[1:] == ["Frame 3 sampled at 5.00 seconds: "]
    assert labels(49, rate=Fraction(24000, 1001))[-1].endswith("4 sampled at 1.97 seconds: ")  # 48 frames of 41 ms


def test_a_sound_track_is_heard_once_after_its_own_video(tmp_path):
    samples, sounding = read_audio(MEDIA / "43.wav"), tmp_path / "sounding.mkv"
    with av.open(str(MEDIA / "42.mkv")) as original, av.open(str(sounding), "w") as container:
        stream = container.add_stream_from_template(original.streams.video[0])
        packets = add_sound(container, samples, "flac")
        for packet in list(original.demux())[:-1]:
            packet.stream = stream
            packets.append(packet)
        container.mux(packets)
    videos, hearing = [MEDIA / "35.mkv", sounding], processor(replace(CONFIG, video_sound=True))

    def runs(using=hearing, **media):
        example = prepare(row(**media), using=using)
        return list(dict.fromkeys((type(span.item), span.item.source) for span in example.spans))

    seen = [(Tubelet, path) for path in videos]
    assert runs(processor(), video=videos) == seen
    assert runs(video=videos) == [*seen, (Clip, sounding)]
    assert runs(video=videos[::-1]) == [seen[1], (Clip, sounding), seen[0]]
    for extracted in (sounding, MEDIA / "43.wav", write_sound(tmp_path / "a.mp3", samples, "mp3")):
        assert runs(video=videos, audio=extracted) == [*seen, (Clip, extracted)]
    other = write_wav(tmp_path / "other.wav", len(samples))
    assert runs(video=videos, audio=other) == [*seen, (Clip, sounding), (Clip, other)]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_large_an_image_is_refused_from_its_header(side):
    file = bytearray(saved(Image.new("L", (1, 1))))
    struct.pack_into(">II", file, 16, side, side)
    struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    for read in (image_size, read_image):
        with pytest.raises(UserError, match="limit"):
            read(bytes(file))


def test_too_large_a_frame_and_too_long_a_sound_are_refused(monkeypatch):
    monkeypatch.setattr(footage, "MAX_FRAME_PIXELS", 100)
    monkeypatch.setattr(audio, "MAX_HOURS", 0)
    for media in ({"video": MEDIA / "35.mkv"}, {"audio": MEDIA / "20.wav"}):
        with pytest.raises(UserError, match="the limit is"):
            prepare(row(**media))
