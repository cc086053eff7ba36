"""transformers' side. Each task tries the settings that could be fastest, and reports the best."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.cpu.protocol import Result, best_seconds, read_rows, serve
from tests.goldens import peer

type Inputs = dict[str, torch.Tensor]

torch.set_num_threads(len(os.sched_getaffinity(0)))
# A real loop would build these once.
peer._processor = functools.cache(peer._processor)
peer.transformers.PreTrainedTokenizerFast.from_pretrained = functools.cache(
    peer.transformers.PreTrainedTokenizerFast.from_pretrained
)
_EXPERTS = ("eager", "grouped_mm")


def _padded(chats: Sequence[Inputs]) -> list[Inputs]:
    """One batch. A video's frames have a size of their own, so each video goes alone."""
    videos = [chat for chat in chats if "pixel_values_videos" in chat]
    others = [chat for chat in chats if "pixel_values_videos" not in chat]
    batch = {}
    for key in {key for chat in others for key in chat}:
        parts = [chat[key] for chat in others if key in chat]
        joins = key in ("pixel_values", "image_grid_hw")
        batch[key] = torch.cat(parts) if joins else pad_sequence([part[0] for part in parts], batch_first=True)
    return videos + [batch] * bool(batch)


def _by_length(parts: int, chats: list[Inputs]) -> list[Inputs]:
    chats = sorted(chats, key=lambda chat: chat["input_ids"].shape[1])
    return [batch for part in itertools.batched(chats, -(-len(chats) // parts)) for batch in _padded(part)]


_BATCHINGS = {"one at a time": list} | {
    f"padded, in {parts} by length": functools.partial(_by_length, parts) for parts in (1, 2, 3)
}


def _steps(chats: list[Inputs]) -> list[list[Inputs]]:
    """Of about 2,048 real tokens."""
    ends = itertools.accumulate(chat["input_ids"].shape[1] for chat in chats)
    return [
        [chat for chat, _ in step]
        for _, step in itertools.groupby(zip(chats, ends, strict=True), lambda pair: (pair[1] - 1) // 2048)
    ]


def _best_rate(
    model: torch.nn.Module, steps: list[list[Inputs]], run: Callable[[list[Inputs]], object]
) -> tuple[float, str]:
    """After a step to warm up, every setting is timed on the next three."""

    def seconds(experts: str, batching: str, steps: list[list[Inputs]]) -> float:
        model.language_model.set_experts_implementation(experts)
        return best_seconds(lambda: [run(_BATCHINGS[batching](step)) for step in steps], 1)

    seconds("grouped_mm", "padded, in 2 by length", steps[:1])
    # The eager form writes a whole layer's gradient for each expert, so it is no candidate in training.
    batchings = list(_BATCHINGS) if len(steps[0]) > 1 else ["one at a time"]
    settings = itertools.product(_EXPERTS[torch.is_grad_enabled() :], batchings)
    timings = {setting: seconds(*setting, steps[1:4]) for setting in settings}
    if len(batchings) == 1:  # on uneven shapes torch.compile fails in training, and slows scoring
        model.language_model.model.compile()
        seconds("grouped_mm", *batchings, steps[:1])
        timings["grouped_mm", "compiled"] = seconds("grouped_mm", *batchings, steps[1:4])
    best = min(timings, key=timings.__getitem__)
    return sum(chat["input_ids"].shape[1] for step in steps[1:4] for chat in step) / timings[best], ", ".join(best)


def train(folder: Path, data: Path) -> Result:
    """Its inputs are prepared beforehand, and its head sees only supervised tokens."""
    model, chats = peer.load(folder), []
    model.vision_model.requires_grad_(False)
    model.audio_tower.requires_grad_(False)
    for row in read_rows(data):
        inputs = peer.encode(folder, row["messages"])
        supervised = torch.zeros_like(inputs["input_ids"], dtype=torch.bool)
        supervised[:, -len(row["messages"][-1]["content"]) - 3 : -2] = True
        chats.append(inputs | {"supervised": supervised})
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, head = torch.optim.AdamW(trained, 1e-5, fused=True), model.language_model.lm_head
    model.language_model.lm_head = torch.nn.Identity()

    def step(batches: list[Inputs]) -> None:
        for batch in batches:
            inputs, mask = {key: value for key, value in batch.items() if key != "supervised"}, batch["supervised"]
            logits = head(model(**inputs, use_cache=False).logits[mask])
            torch.nn.functional.cross_entropy(logits, batch["input_ids"].roll(-1, 1)[mask]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    rate, settings = _best_rate(model, _steps(chats), step)
    return Result(rate, settings=settings)


@torch.inference_mode()
def scoring(folder: Path, data: Path) -> Result:
    model, chats = peer.load(folder), [peer.encode(folder, row["messages"]) for row in read_rows(data)]

    def logprobs(batches: list[Inputs]) -> list[torch.Tensor]:
        pairs = (zip(model(**batch, use_cache=False).logits, batch["input_ids"], strict=True) for batch in batches)
        return [peer.next_token_logprobs(*pair) for pair in itertools.chain.from_iterable(pairs)]

    rate, settings = _best_rate(model, _steps(chats), logprobs)
    return Result(rate, torch.cat(logprobs(chats[:8])).tolist(), settings)


@torch.inference_mode()
def generation(folder: Path, data: Path) -> Result:
    model, rows = peer.load(folder).language_model, read_rows(data)
    prompts = [peer.encode(folder, row["messages"], generation_prompt=True)["input_ids"][0] for row in rows]
    by_reply_length, first_tokens = sorted(range(len(rows)), key=lambda at: rows[at]["new_tokens"]), {}

    def run(size: int, most: int = 10**6) -> None:
        for group in itertools.batched(by_reply_length, size):
            ids = pad_sequence([prompts[at] for at in group], batch_first=True, padding_side="left")
            new = min(most, rows[group[-1]]["new_tokens"])
            out = model.generate(ids, attention_mask=ids > 0, do_sample=False, min_new_tokens=new, max_new_tokens=new)
            first_tokens.update(zip(group, out[:, ids.shape[1] :][:, :4].tolist(), strict=True))

    def seconds(experts: str, size: int) -> float:
        model.set_experts_implementation(experts)
        return best_seconds(functools.partial(run, size), 1)

    # The experts' form is chosen first, then the batch's size. That choice runs again, and then with decoding compiled.
    run(min(8, len(rows)), 4)
    tried = functools.cache(seconds)
    experts = min(_EXPERTS, key=lambda experts: tried(experts, min(8, len(rows))))
    size = min({min(size, len(rows)) for size in (4, 8, 16, 32)}, key=lambda size: tried(experts, size))
    timings = {experts: min(tried(experts, size), seconds(experts, size))}
    plain, compiled = model.forward, torch.compile(model.forward)
    model.forward = functools.wraps(plain)(
        lambda **inputs: (compiled if inputs["input_ids"].shape[1] == 1 else plain)(**inputs)
    )
    timings["grouped_mm, compiled"] = min(seconds("grouped_mm", size) for _ in range(3))  # the first compiles
    best = min(timings, key=timings.__getitem__)
    tokens = [token for at in range(len(rows)) for token in first_tokens[at]]
    return Result(sum(row["new_tokens"] for row in rows) / timings[best], tokens, f"{best}, batches of {size}")


def preparation(folder: Path, data: Path) -> Result:
    rows = read_rows(data)

    def prepare() -> list[int]:
        return [peer.encode(folder, row["messages"], generation_prompt=True)["input_ids"].shape[1] for row in rows]

    lengths = prepare()
    return Result(sum(lengths) / best_seconds(prepare, 5), lengths)


if __name__ == "__main__":
    serve(train, scoring, generation, preparation)
