"""Files that a plain decode reads without complaint, and wrongly."""

import io
import struct

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, TiffImagePlugin

from omni_jax.errors import UserError
from omni_jax.inputs.audio import audio_clips, read_audio, read_clips, same_sound
from omni_jax.inputs.footage import decode_frames, scan_video
from omni_jax.inputs.image import image_size, read_image
from tests.inputs.media import prepare, row, write_video, write_wav
from tests.inputs.test_image import NOISE, saved
from tests.inputs.test_saved_media import write_sound
from tests.support import FIXTURES

CASES = FIXTURES / "cases"
TAGS = ExifTags.Base
PQ, HLG = 16, 18


def test_a_twelve_bit_tiff_reaches_white():
    picture = read_image(CASES / "twelve_bit.tif")
    assert (picture.min(), picture.max()) == pytest.approx((0, 255))


def tiff(values, dtype, tags=None):
    return saved(Image.fromarray(np.array([values], dtype)), "TIFF", tiffinfo=tags or {})


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (tiff([0, 341, 1023], np.uint16, {TAGS.MaxSampleValue: 1023}), [0, 85, 255]),
        (tiff([0, 257, 771], np.uint16, {TAGS.MaxSampleValue: 771}), [0, 1, 3]),  # only this picture's brightest
        (tiff([0, 21845, 65535], np.uint16, {TAGS.PhotometricInterpretation: 0}), [255, 170, 0]),
        (tiff([-0.02, 0.2, 1.03], np.float32), [0, 51, 255]),
        (tiff([0, 85, 255], np.float32), [0, 85, 255]),
        (b"P5 3 1 4095 " + struct.pack(">3H", 0, 1365, 4095), [0, 85, 255]),
    ],
    ids=["ten-bit", "dark", "white-is-zero", "overshoot", "float-255", "pgm"],
)
def test_deep_grey_is_scaled_by_its_range(file, expected):
    np.testing.assert_allclose(read_image(file)[0, :, 0], expected, atol=0.01)


@pytest.mark.parametrize(
    "file", [tiff([-1, 1], np.float32), tiff([-1000, 3000], np.int32), tiff([0, 3000], np.float32)]
)
def test_pixels_of_no_known_range_are_refused(file):
    with pytest.raises(UserError, match="white is unknown"):
        read_image(file)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_heic_photo_is_read_upright(orientation):
    picture = np.zeros((64, 128, 3), np.uint8)
    picture[:32, :64] = (200, 40, 90)
    exif, file = Image.Exif(), io.BytesIO()
    exif[TAGS.Orientation] = orientation
    pillow_heif.from_bytes("RGB", (128, 64), picture.tobytes()).save(file, exif=exif.tobytes(), quality=-1, chroma=444)
    expected = np.rot90(picture, -1) if orientation == 6 else picture
    assert image_size(file.getvalue()) == expected.shape[:2]
    np.testing.assert_allclose(read_image(file.getvalue()), expected, atol=3)
    with pytest.raises(UserError, match="cannot read"):
        read_image(file.getvalue()[:-80])


def test_a_tiff_of_several_pages_is_refused_and_a_preview_is_no_page():
    def with_second(subfile_type):
        file = io.BytesIO()
        with TiffImagePlugin.AppendingTiffWriter(file) as writer:
            for picture, kind in ((NOISE, 0), (NOISE[::2, ::2], subfile_type)):
                Image.fromarray(picture).save(writer, "TIFF", tiffinfo={TAGS.NewSubfileType: kind})
                writer.newFrame()
        return file.getvalue()

    np.testing.assert_array_equal(read_image(with_second(1)), NOISE)
    with pytest.raises(UserError, match="2 pages"):
        prepare(row(image=with_second(0)))


def test_a_heic_file_of_several_photos_is_refused_and_a_photo_is_no_video():
    photos, one, two = pillow_heif.from_pillow(Image.fromarray(NOISE)), io.BytesIO(), io.BytesIO()
    photos.save(one)
    photos.add_from_pillow(Image.fromarray(NOISE[::-1]))
    photos.save(two)
    with pytest.raises(UserError, match="2 pages"):
        image_size(two.getvalue())
    with pytest.raises(UserError, match="it is a photo"):
        scan_video(one.getvalue())


@pytest.mark.parametrize("format_", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_given_as_a_video_has_all_its_frames(format_):
    first, *others = (Image.new("RGB", (32, 32), colour) for colour in ("red", "green", "blue"))
    footage = scan_video(saved(first, format_, save_all=True, append_images=others, duration=500))
    assert footage.timeline.seconds.tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(("size", "cause"), [((4_000_000, 1), "10,000 to 1"), ((1, 10_000), "long and thin")])
def test_an_absurd_shape_is_a_bad_row(size, cause):
    with pytest.raises(UserError, match=cause):
        prepare(row(image=saved(Image.new("1", size))))


def test_postscript_is_not_run():
    with pytest.raises(UserError, match="PostScript"):
        image_size(saved(Image.fromarray(NOISE), "EPS"))


@pytest.mark.parametrize("kind", ["video", "audio"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.txt", (CASES / "notes.txt").read_text()),
        ("list.mp4", "ffconcat version 1.0\nfile {}\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"),
    ],
    ids=["text", "concatenation", "playlist"],
)
def test_only_real_containers_open(tmp_path, kind, name, text):
    real = tmp_path / "real.ts"
    write_video(real, 4, codec="libx264") if kind == "video" else write_sound(real, np.zeros(32_000, np.float32), "aac")
    assert prepare(row(**{kind: real})).spans
    (tmp_path / name).write_text(text.replace("{}", real.name))
    with pytest.raises(UserError, match="not a video or a sound"):
        prepare(row(**{kind: tmp_path / name}))


def write_hdr_video(path, transfer, signals):
    """Grey bars, in 10 bits."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=2, width=16 * len(signals), height=16, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(16 * len(signals), 16, "yuv444p10le")
        for target in (stream.codec_context, frame):
            target.color_trc, target.color_primaries, target.colorspace, target.color_range = transfer, 9, 9, 1
        for plane, values in zip(frame.planes, (np.repeat(64 + 876 * np.array(signals), 16), 512, 512), strict=True):
            np.frombuffer(plane, np.uint16).reshape(16, -1)[:, : frame.width] = np.round(values)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(("transfer", "white"), [(HLG, 0.75), pytest.param(PQ, 0.58, marks=pytest.mark.slow)])
def test_hdr_video_is_tone_mapped(tmp_path, transfer, white):
    """Black, a grey card, white and a lamp, at ITU-R BT.2408's levels. vLLM's loader gives these within 1."""
    path = write_hdr_video(tmp_path / "a.mkv", transfer, [0, 0.38, white, 1])
    (picture,) = decode_frames(path, [scan_video(path).frame(0)])
    bars = picture[8, 8::16]
    np.testing.assert_allclose(bars, np.tile([[0], [108], [254], [255]], 3), atol=2)


SPEECH = np.random.default_rng(0).uniform(-0.5, 0.5, (48_000, 1))


def test_channels_that_cancel_make_a_bad_row(tmp_path):
    after_a_pause = np.vstack([np.zeros((16_000, 1)), SPEECH]) * [1, -0.95]
    for path in (CASES / "opposed.wav", write_wav(tmp_path / "a.wav", after_a_pause)):
        with pytest.raises(UserError, match="channels cancel"):
            prepare(row(audio=path))


def test_channels_that_cancel_later_are_found_in_decoding(tmp_path):
    samples = np.vstack([np.tile(SPEECH, (11, 2)), np.tile(SPEECH, (19, 1)) * [1, -1]])
    with pytest.raises(UserError, match="channels cancel"):
        read_clips(audio_clips(write_wav(tmp_path / "a.wav", samples)), 16)


@pytest.mark.parametrize("gains", [[1, 0], [1, -0.3], [0, 0], [0, 0, 1, 0, 0, 0, 0, 0]])
def test_channels_that_only_differ_are_mixed(tmp_path, gains):
    path = write_wav(tmp_path / "a.wav", SPEECH * gains)
    assert len(read_clips(audio_clips(path), 16)[0]) == 300
    np.testing.assert_allclose(read_audio(path), SPEECH[:, 0] * np.mean(gains), atol=1e-4)


@pytest.mark.parametrize("second", [10, 32])
def test_sounds_that_differ_for_one_second_are_two(tmp_path, second):
    first = np.tile(SPEECH, (11, 1))
    other = first.copy()
    other[second * 16_000 :][:16_000] = SPEECH[::-1][:16_000]
    sounds = {"first": first, "quieter": first / 4, "other": other}
    first, quieter, other = (audio_clips(write_wav(tmp_path / f"{name}.wav", sound)) for name, sound in sounds.items())
    assert same_sound(first, quieter) and not same_sound(first, other)


def test_two_spans_of_one_file_are_two_sounds(tmp_path):
    path = write_wav(tmp_path / "a.wav", SPEECH)
    assert not same_sound(audio_clips(path, 0, 1), audio_clips(path, 1, 2))
