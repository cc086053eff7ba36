"""The demos: they write their own data and model, then take the ordinary path."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any

from omni_jax.api.generate import GenerateSettings, generate_replies
from omni_jax.api.rl import RlSettings, reinforce
from omni_jax.api.session import ModelSettings, start_jax
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.demo.media import TASKS
from omni_jax.demo.model import write_model
from omni_jax.demo.questions import with_shuffled_media, write_questions, write_rows
from omni_jax.errors import UserError
from omni_jax.paths import absolute_path, in_bucket
from omni_jax.train.checkpoints import claim_run

log = logging.getLogger(__name__)

_SHOWN = 4


@contextmanager
def _located[S: TrainSettings](settings: S, name: str) -> Iterator[tuple[S, Path]]:
    """With an output folder, by default one for each seed; and the folder in it for the demo's own files.

    That folder is claimed, since a second demo would write the first one's data again while it trains.
    """
    output = settings.output or f"runs/{name}{f'_seed_{settings.seed}' if settings.seed else ''}"
    if in_bucket(output) or settings.hosts.detect or settings.hosts.count > 1:
        raise UserError("The demo runs on one host, in a local --output folder.")
    start_jax(settings)
    with claim_run(absolute_path(output) / "demo"):
        yield dataclasses.replace(settings, output=output), Path(output).expanduser() / "demo"


def _on_the_same_devices(settings: ModelSettings, model: str | None) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(ModelSettings)} | {"model": model}


def _replies(settings: ModelSettings, model: str | None, prompts: str) -> list[str]:
    asking = GenerateSettings(**_on_the_same_devices(settings, model), data=prompts, temperature=0, max_new_tokens=8)
    return [row["text"] for row in generate_replies(asking)]


def train_demo(settings: TrainSettings) -> dict[str, tuple[float, float]]:
    """Teach a small model to see and hear. Returns each modality's held-out accuracy: as is, and shuffled."""
    with _located(settings, "demo") as located:
        return _train_demo(*located)


def _train_demo(settings: TrainSettings, folder: Path) -> dict[str, tuple[float, float]]:
    log.info("Writing pictures, videos, sounds and an untrained model to %s.", folder)
    lessons = write_questions(folder, "train", TASKS, each=400, seed=0)
    held_out = write_questions(folder, "test", TASKS, each=64, seed=1)
    fine_tune(
        dataclasses.replace(
            settings,
            model=write_model(folder / "model"),
            data=write_rows(folder / "train.jsonl", (question.chat() for question in lessons)),
            eval_data=write_rows(folder / "test.jsonl", (question.chat() for question in held_out)),
        )
    )

    asked = held_out + with_shuffled_media(held_out)
    prompts = write_rows(folder / "prompts.jsonl", (question.prompt() for question in asked))
    replies = _replies(settings, settings.output, prompts)
    accuracies = {}
    for kind, task in TASKS.items():
        results = [(question, reply) for question, reply in zip(asked, replies, strict=True) if question.kind == kind]
        print(f"\n{task.question}")
        for question, reply in results[:_SHOWN]:
            print(f"  {folder / question.file}: {reply!r} (the truth is {question.answer!r})")
        right = [question.answer == reply for question, reply in results]
        accuracies[kind] = (mean(right[: len(right) // 2]), mean(right[len(right) // 2 :]))
    print("\nHeld-out accuracy, and with the media shuffled (chance is 25%):")
    for kind, (true, shuffled) in accuracies.items():
        print(f"  {kind}  {true:4.0%}  {shuffled:4.0%}")
    return accuracies


def rl_demo(settings: RlSettings) -> tuple[float, float]:
    """Teach a guessing model to name colours, by reward alone. Returns its held-out reward before and after."""
    with _located(settings, "demo_rl_control" if settings.grpo.shuffle_rewards else "demo_rl") as located:
        return _rl_demo(*located)


def _rl_demo(settings: RlSettings, folder: Path) -> tuple[float, float]:
    lessons = write_questions(folder, "train", ["image"], each=512, seed=0)
    held_out = write_questions(folder, "test", ["image"], each=64, seed=1)

    log.info("First the model learns what an answer looks like, from answers that say nothing about the pictures.")
    guesser = str(folder / "guesser")
    guesses = write_rows(folder / "guesses.jsonl", (question.chat() for question in with_shuffled_media(lessons)))
    devices = _on_the_same_devices(settings, write_model(folder / "model"))
    fine_tune(
        TrainSettings(
            **devices,
            data=guesses,
            output=guesser,
            steps=30,
            seq_len=256,
            max_buckets=1,
            learning_rate=3e-3,
            freeze=("vision", "vision_projector"),
        )
    )

    prompts = write_rows(folder / "prompts.jsonl", (question.prompt() for question in lessons))
    tests = write_rows(folder / "test.jsonl", (question.prompt() for question in held_out))
    history = reinforce(dataclasses.replace(settings, model=guesser, data=prompts, eval_data=tests))
    before, after = (
        mean(
            question.answer == reply for question, reply in zip(held_out, _replies(settings, model, tests), strict=True)
        )
        for model in (guesser, settings.output)
    )
    rewards = [line["reward"] for line in history]
    print(f"\nReward in the first three steps: {mean(rewards[:3]):.2f}. In the last five: {mean(rewards[-5:]):.2f}.")
    print(f"Reward on held-out pictures: {before:.2f} before, {after:.2f} after.")
    return before, after
