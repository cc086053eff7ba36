"""Train a model from random weights to read handwritten digits, with `launch.train` on the project's own kernels.

The pictures are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository. It fails if a kernel is not in use, or if it reads too few held-out digits.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.accelerator.cases import RELEASED
from omni_jax.config import read_json
from omni_jax.demo.model import write_model
from omni_jax.demo.questions import write_rows
from omni_jax.ops.kernels import name_of
from omni_jax.train.metrics import read_metrics
from omni_jax.weights.random import write_random_weights
from omni_jax.weights.run import RECORD

_HELD_OUT = 360  # of 1,797
_LEAST_ACCURACY = 0.9  # chance is 0.1
_SIDE = 64  # pixels: 16 patches, which make 4 tokens


class Form(NamedTuple):
    kernels: dict[str, str]
    flags: str


ON_THE_CPU = Form({"scan": "pallas_tpu_interpret"}, "--steps 120 --seq_len 256 --batch_size 4 --learning_rate 3e-3")
ON_AN_H100 = Form(
    {"scan": "pallas_gpu", "attention": "mosaic_gpu", "experts": "mosaic_gpu"},
    "--steps 400 --seq_len 1024 --batch_size 2 --learning_rate 1e-4",
)


def write_digits(folder: Path) -> tuple[str, str]:
    """The chats to train on, and those held out."""
    digits, chats = load_digits(), []
    (folder / "media").mkdir(parents=True)
    for number in np.random.default_rng(0).permutation(len(digits.target)).tolist():
        file, ink = f"media/{number}.png", digits.images[number] / 16
        Image.fromarray(np.uint8(255 * (1 - ink))).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).save(folder / file)
        question = {"role": "user", "content": [{"type": "image", "image": file}, {"type": "text", "text": "?"}]}
        chats.append(
            {"id": number, "messages": [question, {"role": "assistant", "content": str(digits.target[number])}]}
        )
    return write_rows(folder / "train.jsonl", chats[_HELD_OUT:]), write_rows(folder / "test.jsonl", chats[:_HELD_OUT])


def widen(model: Path) -> None:
    """Give the demo's config the released widths. It keeps its few layers, its tokenizer and its small pictures."""
    config, released = read_json(model / "config.json"), read_json(RELEASED)
    pattern = config["llm_config"]["hybrid_override_pattern"]
    config |= {key: released[key] for key in ("vit_hidden_size", "projector_hidden_size")} | {"sound_config": None}
    config["llm_config"] = released["llm_config"] | {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
    }
    config["vision_config"] |= {"hidden_size": released["vit_hidden_size"], "num_attention_heads": 16}
    (model / "config.json").write_text(json.dumps(config))


def _succeeds(module: str, *arguments: object, **environment: str) -> bool:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | environment).returncode == 0


def benchmark(output: Path) -> list[str]:
    """Beside the peer, and then with no peer, which leaves the whole budget to the sweep. Returns what failed."""
    return [
        f"benchmarks.gpu failed in its {mode} mode."
        for mode, environment in {"compare": {}, "sweep": {"PEER_PYTHON": "true"}}.items()
        if not _succeeds("benchmarks.gpu", "--budget", 900, "--output", output / f"{mode}.json", **environment)
    ]


def verdict(run: Path, form: Form) -> list[str]:
    """What is wrong with a finished run."""
    used, last = read_json(run / RECORD)["kernels"], read_metrics(epath.Path(run))[-1]
    print(f"After {last['step']} steps it reads {last['eval_accuracy']:.1%} of {_HELD_OUT} held-out digits.")
    faults = [
        f"The {op} ran as {used[op]}, not {name}." for op, name in form.kernels.items() if name_of(used[op]) != name
    ]
    return faults + [f"The accuracy is below {_LEAST_ACCURACY:.0%}."] * (last["eval_accuracy"] < _LEAST_ACCURACY)


def train(folder: Path, output: Path, gpu: bool) -> list[str]:
    form, model, run = ON_AN_H100 if gpu else ON_THE_CPU, Path(write_model(folder / "model")), folder / "run"
    if gpu:
        widen(model)
        write_random_weights(model, dtype=jnp.bfloat16)
    lessons, held_out = write_digits(folder)
    flags = ["--config", "demo", "--model", model, "--data", lessons, "--eval_data", held_out, "--output", run]
    flags += [
        "--checkpoint_every",
        10**6,
        *form.flags.split(),
        *(f"--kernels.{op}={k}" for op, k in form.kernels.items()),
    ]
    if not _succeeds("launch.train", *flags, **({} if gpu else {"JAX_PLATFORMS": "cpu"})):
        return ["launch.train failed."]
    for name in ("metrics.jsonl", RECORD):
        (output / name).write_bytes((run / name).read_bytes())
    return verdict(run, form)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on an H100, at the released widths, after benchmarks.gpu")
    parser.add_argument("--output", type=Path, default="runs/digits", help="a folder for the figures")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # this process must not hold the device
    (output := arguments.output.absolute()).mkdir(parents=True, exist_ok=True)
    faults = benchmark(output) if arguments.gpu else []
    with tempfile.TemporaryDirectory() as scratch:
        faults += train(Path(scratch), output, arguments.gpu)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
