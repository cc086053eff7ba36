"""Paths and helpers that several test folders share."""

import contextlib
import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from etils import epath

from omni_jax.config import OmniConfig
from omni_jax.demo.media import TASKS
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from omni_jax.sharding import MeshShape, make_mesh

FIXTURES = Path(__file__).parent / "fixtures"
REFERENCE = FIXTURES / "reference"
CHECKPOINT = REFERENCE / "checkpoint"
CHATS = REFERENCE / "chats.jsonl"
RELEASED = FIXTURES / "released"


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def mock_bucket(folder):
    """Makes gs://NAME another name for folder/NAME."""

    def local(path):
        return str(folder / str(path).removeprefix("gs://"))  # an absolute path stays as it is

    def at_local(real, path, *arguments, **options):
        return real(local(path), *arguments, **options)

    def between_local(real, source, target):
        return real(local(source), local(target))

    of_one_path = ("exists", "isdir", "listdir", "stat", "open", "makedirs", "remove")
    return epath.testing.mock_epath(**dict.fromkeys(of_one_path, at_local), replace=between_local)


@functools.cache
def reference_examples(name="chats", tokens=4096):
    processor = Processor(CHECKPOINT, OmniConfig.from_folder(CHECKPOINT))
    chats = [Chat.from_json(row, REFERENCE) for row in read_jsonl(REFERENCE / f"{name}.jsonl")]
    return {chat.id: processor.prepare(chat, Limits(tokens), generation_prompt=name == "prompts") for chat in chats}


def text_chats(count, seed=0):
    random = np.random.default_rng(seed)

    def turn(role):
        return {"role": role, "content": " ".join(map(str, random.integers(0, 99, random.integers(1, 7))))}

    return [{"id": number, "messages": [turn("user"), turn("assistant")]} for number in range(count)]


def random_chats(count, folder):
    """Of any length, with any mix of media."""
    random, chats = np.random.default_rng(0), text_chats(count)
    for chat in chats:
        parts = [chat["messages"][0]["content"] * random.integers(1, 6)]
        for number, kind in enumerate(random.choice(list(TASKS), random.integers(0, 4)).tolist()):
            path = folder / f"{chat['id']}-{number}.{TASKS[kind].suffix}"
            TASKS[kind].write(path, TASKS[kind].answers[number], random)
            parts.append({"type": kind, kind: path.name})
        chat["messages"][0]["content"] = parts
    return chats


@contextlib.contextmanager
def compiles():
    """The names of the programs that are lowered meanwhile, whether or not the disk's cache then has them."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def start_command(name, *arguments, as_installed=False, **options):
    module = ["launch", name] if as_installed else [f"launch.{name}"]
    command = [sys.executable, "-m", *module, *map(str, arguments)]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options)


def run_command(name, *arguments, status=0, timeout=900):
    with start_command(name, *arguments) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.kill()
    assert process.returncode == status, output
    return output


def on_mesh(data=1, tensor=1, context=1):
    return jax.set_mesh(make_mesh(MeshShape(data, tensor, context)))


def assert_trees_close(actual, expected, tolerance):
    """Leaf by leaf, relative to the largest expected value of that leaf."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        want = np.asarray(want, np.float64)
        bound = tolerance * max(np.abs(want).max(initial=0), 1e-6)
        np.testing.assert_allclose(
            np.asarray(got, np.float64), want, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )
