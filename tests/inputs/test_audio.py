import av
import numpy as np
import pytest
from transformers.audio_utils import mel_filter_bank

from omni_jax.errors import UserError
from omni_jax.inputs.audio import audio_clips, read_audio, read_clips
from omni_jax.inputs.example import count_tokens
from omni_jax.inputs.mel import log_mel
from tests.inputs.media import write_wav


@pytest.mark.parametrize(
    ("samples", "tokens"),
    [(1279, [1]), (1280, [1]), (1281, [1]), (1440, [2]), (160_000, [125]), (480_001, [375, 2]), (1, [2])],
)
def test_tokens_count_valid_frames_only(tmp_path, samples, tokens):
    clips = audio_clips(write_wav(tmp_path / "a.wav", samples))
    assert [count_tokens(clip) for clip in clips] == tokens
    assert [-(-len(mel) // 8) for mel in read_clips(clips, 128)] == tokens


def test_log_mel_equals_the_formula_in_float64():
    samples = np.random.default_rng(0).uniform(-1, 1, 48_077).astype(np.float32)
    padded = np.pad(samples - 0.97 * np.pad(samples[:-1].astype(np.float64), (1, 0)), 256)
    frames = np.stack([padded[160 * at : 160 * at + 512] for at in range(300)])
    power = np.abs(np.fft.rfft(frames * np.pad(np.hanning(400), 56))) ** 2
    mel = np.log(power @ mel_filter_bank(257, 80, 0, 8000, 16000, "slaney", "slaney") + 2**-24)
    expected = (mel - mel.mean(axis=0)) / (mel.std(axis=0, ddof=1) + 1e-5)
    np.testing.assert_allclose(log_mel(samples, 80), expected, rtol=0, atol=1e-4)


def test_silence_gives_zeros():
    assert not log_mel(np.zeros(16_000, np.float32), 128).any()


def test_each_clip_is_standardised_alone(tmp_path):
    path = write_wav(tmp_path / "a.wav", 500_000)
    first, second = audio_clips(path)
    samples = read_audio(path)
    for mel, part in zip(read_clips([second, first], 128), (samples[480_000:], samples[:480_000]), strict=True):
        np.testing.assert_array_equal(mel, log_mel(part, 128))


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (48_000, 8)])
def test_any_rate_becomes_16_khz_without_aliasing(tmp_path, rate, channels):
    time = np.arange(rate) / rate
    wave = 0.4 * np.sin(2 * np.pi * 440 * time) + 0.4 * np.sin(2 * np.pi * 12_000 * time) * (rate > 24_000)
    path = write_wav(tmp_path / "a.wav", np.tile(wave[:, None], channels), rate)
    assert audio_clips(path)[0].samples == 16_000
    expected = 0.4 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    np.testing.assert_allclose(read_audio(path.read_bytes())[500:-500], expected[500:-500], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (16_000, 2), (44_100, 3), (8000, 1)])
def test_a_plain_wav_is_read_without_ffmpeg_to_the_same_bits(tmp_path, monkeypatch, rate, channels):
    path = write_wav(tmp_path / "a.wav", np.random.default_rng(0).uniform(-0.9, 0.9, (250_001, channels)), rate)
    results = []
    for reader, stand_in in (("open_container", None), ("open_plain_wav", lambda _: None)):
        with monkeypatch.context() as patch:
            patch.setattr(f"omni_jax.inputs.audio.{reader}", stand_in)
            results.append((audio_clips(path), read_audio(path), read_clips(audio_clips(path), 128)))
    np.testing.assert_equal(*results)


def test_a_damaged_wav_header_gets_ffmpegs_verdict(tmp_path, monkeypatch):
    whole = write_wav(tmp_path / "a.wav", 4000).read_bytes()
    files = [whole[:at] + bytes([value]) + whole[at + 1 :] for at in range(44) for value in (0, 3, 255)]

    def verdict(file):
        try:
            return [clip.samples for clip in audio_clips(file)], read_audio(file).tobytes()
        except UserError:
            return "refused"

    files += [whole[:size] for size in (0, 11, 43, 44, 4000, len(whole) - 1)]
    direct = list(map(verdict, files))
    monkeypatch.setattr("omni_jax.inputs.audio.open_plain_wav", lambda _: None)
    assert [number for number, file in enumerate(files) if verdict(file) != direct[number]] == []
    assert "refused" in direct


@pytest.mark.parametrize(
    ("name", "codec"), [("a.flac", "flac"), ("a.mp3", "mp3"), ("a.m4a", "aac"), ("a.ogg", "libopus")]
)
def test_length_is_known_without_decoding(tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.float32), format="flt", layout="mono")
        frame.rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert audio_clips(tmp_path / name)[0].samples == 16_000
