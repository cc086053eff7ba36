"""Harmless damage is read past, and missing content is refused."""

import av
import numpy as np
import pytest
from PIL import Image

from omni_jax.errors import UserError
from omni_jax.inputs.audio import audio_clips
from omni_jax.inputs.image import image_size, read_image
from omni_jax.inputs.video import read_tubelets
from tests.inputs.media import CONFIG, prepare, row, sampled, write_video, write_wav
from tests.inputs.test_image import NOISE, saved
from tests.inputs.test_saved_media import write_sound


@pytest.mark.parametrize("block", [b"garbage!!", b"II*\0"])
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_a_damaged_exif_block_means_upright(kind, block):
    file = saved(Image.fromarray(NOISE), kind, exif=b"Exif\0\0" + block, lossless=True)
    assert image_size(file) == NOISE.shape[:2]
    np.testing.assert_array_equal(read_image(file), NOISE)


def test_a_32_bit_tiff_is_scaled_by_its_range():
    grey = NOISE[..., 0].astype(np.int32)
    for scale in (1, 257):
        np.testing.assert_allclose(read_image(saved(Image.fromarray(grey * scale), "TIFF"))[..., 0], grey, atol=1e-3)
    with pytest.raises(UserError, match="white is unknown"):
        read_image(saved(Image.fromarray(grey << 16), "TIFF"))


def test_a_copied_cut_starts_at_its_first_decodable_frame(tmp_path):
    options = {"x265-params": "keyint=22:log-level=0:scenecut=0:b-adapt=0"}
    whole, cut = write_video(tmp_path / "a.mp4", 60, 30, "libx265", options=options), tmp_path / "a.mkv"
    with av.open(str(whole)) as original, av.open(str(cut), "w") as container:
        stream = container.add_stream_from_template(original.streams.video[0])
        packets = list(original.demux())[:-1]
        packets = packets[[at for at, packet in enumerate(packets) if packet.is_keyframe][1] :]
        assert packets[1].pts < packets[0].pts
        for packet in packets:
            packet.stream = stream
            container.mux(packet)
    video = sampled(cut, fps=3)
    assert len(read_tubelets([tubelet for _, tubelet in video.tubelets(CONFIG.vision)], CONFIG.vision)) == 2


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("video", lambda folder: write_video(folder / "a.mkv", 20)),
        ("audio", lambda folder: write_wav(folder / "a.wav", 32_000)),
        ("audio", lambda folder: write_sound(folder / "a.mp3", np.zeros(64_000, np.float32), "mp3")),
    ],
)
def test_a_file_cut_short_is_refused(tmp_path, kind, write):
    file = write(tmp_path).read_bytes()
    assert prepare(row(**{kind: file})).spans
    with pytest.raises(UserError, match="cut short"):
        prepare(row(**{kind: file[: len(file) // 2]}))


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0xFFFF_FFFF])
def test_a_streamed_wav_is_read_to_its_end(tmp_path, size):
    file = bytearray(write_wav(tmp_path / "a.wav", 32_000).read_bytes())
    file[4:8] = file[40:44] = size.to_bytes(4, "little")
    assert [clip.samples for clip in audio_clips(bytes(file))] == [32_000]


def test_a_live_recording_states_no_size(tmp_path):
    file = bytearray(write_video(tmp_path / "a.mkv", 4).read_bytes())
    at = file.index(b"\x18\x53\x80\x67") + 4
    file[at : at + 8] = b"\x01" + b"\xff" * 7
    assert len(sampled(bytes(file)).frames) == 4
