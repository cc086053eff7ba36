"""Our side, through the functions that the commands call. `python -m benchmarks.cpu.ours TASK FOLDER DATA`."""

import dataclasses
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.cpu.protocol import Result, best_seconds, read_rows, serve
from omni_jax import Chat, GenerateSettings, Generator, ScoreSettings, TrainSettings, fine_tune, score
from omni_jax.config import OmniConfig
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import collate
from omni_jax.inputs.example import Limits
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.processor import Processor
from omni_jax.model.layers import Recompute
from omni_jax.train.checkpoints import Checkpoints

_SHAPES = {"wide": (8, 2048), "long": (1, 16384)}  # rows x tokens a step


def train(model: Path, data: Path, recompute: Recompute = "selective") -> Result:
    """One pass. Each step's time includes waiting for its data, and the first is left out."""
    rows, row = _SHAPES.get(data.stem, (1, 2048))
    settings = TrainSettings(model=str(model), data=str(data), seq_len=row, batch_size=rows, recompute=recompute)
    # Chats with media come in several buckets, which a pass before has to compile.
    for _ in range(2 if data.stem == "multimodal" else 1):
        # The peer saves no checkpoint either.
        with tempfile.TemporaryDirectory() as output, mock.patch.object(Checkpoints, "save"):
            buckets = settings.max_buckets if data.stem == "multimodal" else 1
            history = fine_tune(dataclasses.replace(settings, output=output, max_buckets=buckets))
    # A pass has one ragged row, which a long run would not notice. The peer's short step is not timed either.
    ragged = min(history, key=lambda line: line["packing_efficiency"])
    timed = [line for line in history[1:] if line is not ragged]
    tokens = [line["packing_efficiency"] * rows * row for line in timed]
    seconds = sum(count / line["tokens_per_second"] for count, line in zip(tokens, timed, strict=True))
    return Result(sum(tokens) / seconds)


def train_recomputing(model: Path, data: Path) -> Result:
    return train(model, data, "all")


def scoring(model: Path, data: Path) -> Result:
    """From the first result to the last, over the data twice, so that loading and compiling are left out."""
    count = len(read_rows(data))
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as twice:
        twice.write(data.read_text() * 2)
        twice.flush()
        results = score(ScoreSettings(model=str(model), data=twice.name, seq_len=2048, batch_size=1, max_buckets=1))
        timed = [(time.perf_counter(), row) for row in results]
    later = [(when, row) for when, row in timed if when > timed[0][0] + 0.05]  # a step's rows come at once
    rate = sum(len(row["token_ids"]) for _, row in later) / (later[-1][0] - timed[0][0])
    return Result(rate, [value for _, row in timed[:count] for value in row["logprobs"][1:]])


def generation(model: Path, data: Path) -> Result:
    generator, rows = Generator(GenerateSettings(model=str(model), temperature=0, max_new_tokens=256)), read_rows(data)
    requests = []
    for row in rows:
        request = generator.request(generator.prepare(Chat.from_json(row, data.parent)))
        sampling = dataclasses.replace(request.sampling, max_new_tokens=row["new_tokens"], stop_token_ids=())
        requests.append(dataclasses.replace(request, sampling=sampling))
    engine = generator.engine(len(requests), max(len(request.prompt) for request in requests))
    first_tokens = [token for done in engine.complete(requests) for token in done.token_ids[:4]]
    return Result(
        sum(row["new_tokens"] for row in rows) / best_seconds(lambda: list(engine.complete(requests))), first_tokens
    )


def preparation(model: Path, data: Path) -> Result:
    """From files to the arrays of a batch, one chat at a time."""
    config, rows = OmniConfig.from_folder(model), read_rows(data)
    processor, finder = Processor(model, config), MediaFinder(data.parent)

    def prepare() -> list[int]:
        lengths = []
        for row in rows:
            example = processor.prepare(Chat.from_json(row, finder), Limits(32768), generation_prompt=True)
            batch = collate([[example]], bucket_for([[example]]), config)
            np.asarray(batch.patches.pixels if batch.patches else batch.sounds.mel)
            lengths.append(len(example))
        return lengths

    lengths = prepare()
    return Result(sum(lengths) / best_seconds(prepare, 5), lengths)


if __name__ == "__main__":
    serve(train, train_recomputing, scoring, generation, preparation)
