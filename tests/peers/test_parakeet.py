"""Our audio features and tower on real weights: Parakeet CTC, which has biases, input scaling and 80 bands."""

import subprocess
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

from omni_jax.batch import FRAMES_PER_TOKEN
from omni_jax.config import AudioConfig, read_json
from omni_jax.inputs.audio import read_audio
from omni_jax.inputs.mel import log_mel
from omni_jax.model.audio import AudioTower
from omni_jax.model.layers import Execution
from omni_jax.model.state import placed_shapes, with_weights
from omni_jax.weights.files import stored_tensors
from omni_jax.weights.load import read_weights
from tests.goldens.ours import TOLERANCE
from tests.inputs.media import write_wav

SENTENCE = "the quick brown fox jumps over the lazy dog"


@pytest.mark.slow
def test_parakeet_transcribes_synthesised_speech_as_in_transformers(ask_peer, tmp_path):
    files = ["*.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download("nvidia/parakeet-ctc-0.6b", allow_patterns=files))
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "spoken.wav", SENTENCE], check=True)
    audio = write_wav(tmp_path / "speech.wav", read_audio(tmp_path / "spoken.wav").clip(-1, 1)[:, None])
    expected = ask_peer(speech=("transcribe", folder, audio))["speech"]

    config = AudioConfig.from_json(read_json(folder / "config.json")["encoder_config"])
    assert (config.mel_bands, config.linear_bias, config.scale_input) == (80, True, True)
    tower, stored = AudioTower(config, Execution()), stored_tensors(folder)
    shapes = {f"audio.{path}": shape for path, shape in placed_shapes(tower, jax.sharding.get_mesh(), {}).items()}
    weights = read_weights(shapes, {f"sound_encoder.{name}": tensor for name, tensor in stored.items()})
    tower = with_weights(tower, {path.removeprefix("audio."): weight for path, weight in weights.items()})
    mel = log_mel(read_audio(audio), config.mel_bands)
    padding = (0, -len(mel) % FRAMES_PER_TOKEN)
    lane = np.pad(mel, (padding, (0, 0)))[None, None], np.pad(np.ones(len(mel), np.int32), padding)[None, None]
    hidden = np.asarray(jax.jit(AudioTower.__call__)(tower, *lane))[0, 0]
    logits = hidden @ stored["ctc_head.weight"].read()[..., 0].T + stored["ctc_head.bias"].read()
    logprobs = np.asarray(jax.nn.log_softmax(logits))

    assert expected["text"] == SENTENCE
    assert logprobs.argmax(-1).tolist() == expected["token_ids"][: len(logprobs)]
    np.testing.assert_allclose(logprobs.max(-1), expected["logprobs"][: len(logprobs)], rtol=0, atol=TOLERANCE)
