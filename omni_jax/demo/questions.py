"""Chats about the demo's media."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from omni_jax.config import Json
from omni_jax.demo.media import TASKS


class Question(NamedTuple):
    id: str
    kind: str
    file: str
    answer: str

    def prompt(self) -> Json:
        content = [{"type": self.kind, self.kind: self.file}, {"type": "text", "text": TASKS[self.kind].question}]
        return {
            "id": self.id,
            "messages": [{"role": "user", "content": content}],
            "chat_template_kwargs": {"enable_thinking": False},
            "answer": self.answer,
        }

    def chat(self) -> Json:
        prompt = self.prompt()
        return prompt | {"messages": [*prompt["messages"], {"role": "assistant", "content": self.answer}]}


def write_questions(folder: Path, name: str, kinds: Iterable[str], each: int, seed: int) -> list[Question]:
    """Writes the media. Every answer is equally common."""
    (folder / "media").mkdir(parents=True, exist_ok=True)
    random, questions = np.random.default_rng(seed), []
    for kind in kinds:
        task = TASKS[kind]
        for number in range(each):
            id_ = f"{name}-{kind}-{number}"
            question = Question(id_, kind, f"media/{id_}.{task.suffix}", task.answers[number % len(task.answers)])
            task.write(folder / question.file, question.answer, random)
            questions.append(question)
    return questions


def with_shuffled_media(questions: list[Question]) -> list[Question]:
    """The files of each kind dealt out again, so that each answer meets every content equally often."""
    shuffled = []
    for kind, task in TASKS.items():
        alike = [question for question in questions if question.kind == kind]
        for number, question in enumerate(alike):
            group, place = divmod(number, len(task.answers))
            other = alike[number - place + (place + group) % len(task.answers)]
            shuffled.append(question._replace(id=f"{question.id}-shuffled", file=other.file))
    return shuffled


def write_rows(path: Path, rows: Iterable[Json]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
