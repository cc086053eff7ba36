"""The quarter-width model with small towers, and seeded chats for it."""

import json
import shutil
import wave
from pathlib import Path

import av
import numpy as np
from PIL import Image

from omni_jax.config import Json
from omni_jax.demo.questions import write_rows
from omni_jax.weights.random import write_random_weights

_FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
_LANGUAGE = {
    "hybrid_override_pattern": "MEMEM*E",
    "hidden_size": 672,
    "vocab_size": 16384,
    "max_position_embeddings": 32768,
    "mamba_num_heads": 16,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 128,
    "chunk_size": 128,
    "head_dim": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 464,
    "moe_shared_expert_intermediate_size": 928,
}
_PATCHES = {"min_num_patches": 256, "max_num_patches": 1024}


def write_model(folder: Path, seed: int, **language: object) -> None:
    shutil.copytree(_FIXTURES / "reference" / "checkpoint", folder, ignore=shutil.ignore_patterns("model*"))
    config, pixels = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "preprocessor_config"))
    config |= {"vit_hidden_size": 128, "projector_hidden_size": 1024}
    config["llm_config"] |= _LANGUAGE | language
    config["vision_config"] |= _PATCHES | {"hidden_size": 128, "max_img_size": 512, "video_target_num_patches": 256}
    config["sound_config"] |= {
        "hidden_size": 128,
        "intermediate_size": 512,
        "subsampling_conv_channels": 32,
        "projection_hidden_size": 512,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | _PATCHES))
    write_random_weights(folder, seed)


def write_released_processor(folder: Path) -> None:
    """For preparing media at the released resolutions. It has no weights."""
    shutil.copytree(_FIXTURES / "reference" / "checkpoint", folder, ignore=shutil.ignore_patterns("model*"))
    shutil.copytree(_FIXTURES / "released", folder, dirs_exist_ok=True)


class Writer:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.random, self._files = folder, np.random.default_rng(seed), 0

    def text(self, tokens: int) -> str:
        """The tokenizer has no merges of capitals, so each is a token."""
        return "".join(map(chr, self.random.integers(ord("G"), ord("Z") + 1, tokens)))

    def _picture(self, width: int, height: int) -> Image.Image:
        coarse = self.random.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)

    def _part(self, kind: str, suffix: str) -> tuple[Path, Json]:
        self._files += 1
        path = self.folder / f"{self._files}.{suffix}"
        return path, {"type": kind, kind: str(path)}

    def image(self, width: int, height: int) -> Json:
        path, part = self._part("image", "jpg")
        self._picture(width, height).save(path)
        return part

    def video(self, width: int, height: int, frames: int) -> Json:
        """At 2 frames a second, so that both sides decode every frame."""
        path, part = self._part("video", "mp4")
        with av.open(path, "w") as container:
            stream = container.add_stream("mpeg4", rate=2, width=width, height=height, pix_fmt="yuv420p")
            for _ in range(frames):
                container.mux(stream.encode(av.VideoFrame.from_image(self._picture(width, height))))
            container.mux(stream.encode())
        return part

    def audio(self, seconds: int) -> Json:
        """Of a length for which transformers' token count agrees with ours."""
        path, part = self._part("audio", "wav")
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(
                self.random.integers(-9000, 9000, seconds * 16000 // 1280 * 1280 - 640, np.int16).tobytes()
            )
        return part

    def chat(self, question: int, answer: int, *media: Json) -> Json:
        content = [*media, {"type": "text", "text": self.text(question)}]
        reply = [{"role": "assistant", "content": self.text(answer)}] if answer else []
        return {"messages": [{"role": "user", "content": content}, *reply]}

    def uneven(self, median: int) -> int:
        return int(np.clip(self.random.lognormal(np.log(median), 0.7), 4, 5 * median))

    def any_media(self) -> Json:
        width, height = (self.random.integers(12, 40, 2) * 16).tolist()
        kind = self.random.random()
        if kind < 0.5:
            return self.image(width, height)
        return self.video(width, height, 4) if kind < 0.7 else self.audio(int(self.random.integers(2, 12)))


def write_workloads(folder: Path, seed: int) -> None:
    write_model(folder / "model", seed)
    write_released_processor(folder / "released")
    writer = Writer(folder, seed)
    chat, uneven = writer.chat, writer.uneven
    template = 22  # tokens around a question and its answer
    workloads = {
        "multimodal": [chat(uneven(30), uneven(50), writer.any_media()) for _ in range(40)],
        "text": [chat(uneven(80), uneven(100)) for _ in range(40)],
        "dense": [chat(1, 2048 - template - 1) for _ in range(4)],
        "wide": [chat(1, 2048 - template - 1) for _ in range(24)],
        "long": [chat(1, 16384 - template - 1) for _ in range(3)],
        "one_request": [chat(128, 0)],
        "many_requests": [chat(uneven(100), 0) | {"new_tokens": uneven(40)} for _ in range(32)],
        "images": [chat(8, 0, writer.image(*size)) for size in [(640, 480), (1920, 1080), (4000, 3000)] * 2],
        "videos": [chat(8, 0, writer.video(*size)) for size in [(640, 480, 8), (1280, 720, 32)]],
        "sounds": [chat(8, 0, writer.audio(seconds)) for seconds in (3, 10, 30) * 4],
    }
    workloads["one_request"][0]["new_tokens"] = 128
    for name, rows in workloads.items():
        write_rows(folder / f"{name}.jsonl", rows)
