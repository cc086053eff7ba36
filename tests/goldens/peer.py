"""transformers' side of every comparison. It needs torch, and imports nothing from omni_jax."""

import json
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.goldens.family import REFERENCE

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def model_class_and_config(raw):
    """transformers knows neither the released model_type nor that of its sound_config."""
    raw = json.loads(json.dumps(raw))
    if "vision_config" not in raw:
        return transformers.NemotronHForCausalLM, transformers.NemotronHConfig.from_dict(raw)
    (raw.get("sound_config") or {}).pop("model_type", None)
    config = transformers.NemotronH_Omni_Reasoning_V3_Config.from_dict(raw | {"model_type": "nemotron_h_omni"})
    return transformers.NemotronH_Omni_Reasoning_V3, config


def load(folder, dtype=torch.float32):
    kind, config = model_class_and_config(json.loads((Path(folder) / "config.json").read_text()))
    model, report = kind.from_pretrained(
        folder, config=config, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert all(name.endswith(("summary_idxs", "num_batches_tracked")) for name in report["missing_keys"]), report
    return model.eval()


def _processor(folder):
    raw = json.loads((folder / "config.json").read_text())
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    shared = {key: pixels[key] for key in ("norm_mean", "norm_std", "patch_size")}
    video = {key: raw["vision_config"][key] for key in ("video_target_num_patches", "video_maintain_aspect_ratio")}
    bands = (raw.get("sound_config") or {}).get("num_mel_bins", 128)
    return transformers.NemotronH_Omni_Reasoning_V3Processor(
        transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(**pixels),
        transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(**shared, **video),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        transformers.ParakeetFeatureExtractor(feature_size=bands),
    )


def read_frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def render(folder, messages, generation_prompt=False):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer, tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generation_prompt)


def files(messages, kind):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return [REFERENCE / part[kind] for part in parts if part["type"] == kind]


def encode(folder, messages, generation_prompt=False):
    """The model's inputs for one chat. Videos must be at 2 frames a second."""
    tokenizer, text = render(folder, messages, generation_prompt)
    media = {
        "images": [Image.open(path).convert("RGB") for path in files(messages, "image")],
        "videos": [read_frames(path) for path in files(messages, "video")],
        "audio": [soundfile.read(path, dtype="float32")[0] for path in files(messages, "audio")],
    }
    if not any(media.values()):
        return {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False)])}
    media["video_metadata"] = [
        VideoMetadata(len(frames), fps=2, frames_indices=list(range(len(frames)))) for frames in media["videos"]
    ]
    given = {key: value for key, value in media.items() if value}
    inputs = _processor(Path(folder))(text=text, **given, return_tensors="pt", add_special_tokens=False)
    return {key: value for key, value in inputs.items() if key != "attention_mask"}


def next_token_logprobs(logits, token_ids):
    return logits[:-1].log_softmax(-1).gather(1, token_ids[1:, None])[:, 0]


@torch.no_grad()
def score(model, inputs):
    token_ids = inputs["input_ids"][0]
    logprobs = next_token_logprobs(model(**inputs, use_cache=False).logits[0], token_ids)
    return {"token_ids": token_ids.tolist(), "logprobs": [None, *(round(value, 5) for value in logprobs.tolist())]}
