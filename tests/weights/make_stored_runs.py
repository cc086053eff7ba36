"""Write tests/fixtures/stored_runs. Run it with the source tree of release 0.1.0 (commit 4a734f6) as PYTHONPATH.

Each run takes four steps. Its last checkpoint is then removed, so that it stands at step 2 as if it had been stopped.
"""

import json
import shutil
import sys
from pathlib import Path

import av
import numpy as np

from omni_jax import ExportSettings, Lora, ScoreSettings, TrainSettings, export, fine_tune, score
from omni_jax.demo import media, model

SETTINGS = {"steps": 4, "seq_len": 256, "batch_size": 2, "max_buckets": 1, "learning_rate": 1e-2, "checkpoint_every": 2}
_NARROW = {
    "llm_config": {
        **dict.fromkeys(["hidden_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"], 8),
        **dict.fromkeys(["mamba_num_heads", "n_groups", "num_attention_heads"], 2),
        **dict.fromkeys(["mamba_head_dim", "ssm_state_size", "head_dim", "n_routed_experts"], 4),
    },
    "vision_config": {"hidden_size": 8, "max_img_size": 64},
}


def write_video(path, frames, rate):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", rate=rate, width=16, height=16, pix_fmt="bgr0")
        for number in range(frames):
            picture = np.full((16, 16, 3), (37 * number % 256, number % 256, 90), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def write_inputs(folder):
    del model._CONFIG["sound_config"]
    model._CONFIG |= {"vit_hidden_size": 8, "projector_hidden_size": 8}
    for part, sizes in _NARROW.items():
        model._CONFIG[part] |= sizes
    model.write_model(folder / "base")
    write_video(folder / "short.mkv", 70, 30)
    write_video(folder / "long.mkv", 250, 24)  # too long for a row, so it is thinned
    media.write_image(folder / "disc.png", "red", np.random.default_rng(0))
    rows = [
        {"id": "short", "video": "short.mkv", "prompt": "Which way does it move?", "completion": "left"},
        {"id": "long", "video": "long.mkv", "prompt": "Which way does it move?", "completion": "up"},
        {"id": "image", "image": "disc.png", "prompt": "What colour is the disc?", "completion": "red"},
        {"id": "text", "prompt": "What colour is the sky?", "completion": "blue"},
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_run(folder, name, lora):
    run, data = folder / name, str(folder / "chats.jsonl")
    history = fine_tune(TrainSettings(model=str(folder / "base"), data=data, output=str(run), lora=lora, **SETTINGS))
    shutil.rmtree(run / "checkpoints" / "4")
    shutil.rmtree(run / "tensorboard", ignore_errors=True)
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]))
    scores = list(score(ScoreSettings(model=str(run), data=data, seq_len=SETTINGS["seq_len"], max_buckets=1)))
    if lora.rank:
        export(ExportSettings(model=str(run), output=str(folder / "adapter"), format="peft"))
    for file in (run / "run.json", *run.rglob("commit_success.txt"), *folder.glob("adapter/*.json")):
        file.write_text(file.read_text().replace(str(folder), "/moved"))
    expected = {"settings": SETTINGS, "losses": [line["loss"] for line in history], "scores": scores}
    (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    write_inputs(target)
    write_run(target, "full", Lora())
    write_run(target, "lora", Lora(rank=2))
