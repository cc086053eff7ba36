"""What training would see of a dataset, found by decoding all its media and planning one pass."""

import collections
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from tqdm import tqdm

from omni_jax.batch import Bucket
from omni_jax.data.buckets import bucket_for
from omni_jax.data.collate import collate
from omni_jax.data.dataset import DataChanged, Dataset
from omni_jax.data.index import cause_of
from omni_jax.data.lazy import BrokenMedia, LazyArray
from omni_jax.data.packing import Entry, in_order
from omni_jax.data.plans import Planner
from omni_jax.errors import UserError
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.processor import Processor

_UNLIMITED = Limits(sys.maxsize)
_DECODED_AT_ONCE = Bucket(tokens=2**14, patches=2**15, audio_frames=2**16)
_STEPS_PLANNED = 2000  # enough to judge the packing
_SHRUNK_SHOWN = 10
_UNUSED_SHOWN = 200


@dataclass
class Survey:
    bad_rows: list[str]  # each names its file, line and cause
    unused: list[str] = field(default_factory=list)  # the columns that the model does not see
    lengths: dict[str, int] = field(default_factory=dict)  # of examples in tokens, by percentile
    tokens: int = 0
    modalities: dict[str, list[int]] = field(default_factory=dict)  # the examples of each combination
    shrunk: dict[int, str] = field(default_factory=dict)  # by example
    sources: dict[str, str] = field(default_factory=dict)  # of a weighted mixture
    steps: int = 0  # in one pass
    packing_efficiency: float = 0.0  # the share of the buckets' tokens that are real
    buckets: dict[Bucket, float] = field(default_factory=dict)  # each one's share of the steps

    @property
    def examples(self) -> int:
        return sum(map(len, self.modalities.values()))

    def __str__(self) -> str:
        def section(title: str, lines: Sequence[str]) -> list[str]:
            return [title, *(f"  {line}" for line in lines)]

        shrunk = list(self.shrunk.values())
        shrunk[_SHRUNK_SHOWN:] = [f"and {len(shrunk) - _SHRUNK_SHOWN:,} more"] * (len(shrunk) > _SHRUNK_SHOWN)
        lines = [
            f"Examples: {self.examples:,}, with {self.tokens:,} tokens",
            "Lengths: " + ", ".join(f"{name} {tokens:,}" for name, tokens in self.lengths.items()),
            *section("Modalities:", [f"{name}: {len(found):,}" for name, found in sorted(self.modalities.items())]),
            *(section("Sources:", [f"{name}: {text}" for name, text in self.sources.items()]) if self.sources else ()),
            *section(f"Shrunk to fit: {len(self.shrunk):,}", shrunk),
            f"Packing efficiency: {self.packing_efficiency:.1%}. Steps in one pass: {self.steps:,}",
            *section("Buckets:", [f"{share:6.1%} of steps: {bucket}" for bucket, share in self.buckets.items()]),
            *([describe_unused(self.unused)] if self.unused else ()),
            *section(f"Bad rows: {len(self.bad_rows):,}", self.bad_rows),
        ]
        return "\n".join(lines)


def describe_unused(columns: Sequence[str]) -> str:
    more = f", and {len(columns) - _UNUSED_SHOWN:,} more" * (len(columns) > _UNUSED_SHOWN)
    return f"Unused columns, which the model does not see: {', '.join(columns[:_UNUSED_SHOWN])}{more}"


def survey(planner: Planner, processor: Processor, *, generation_prompt: bool = False) -> Survey:
    dataset = planner.dataset
    tokens = dataset.footprints[:, 0]
    percentiles = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
    found = Survey(
        bad_rows=list(dataset.skipped),
        unused=list(dataset.unused),
        lengths={name: int(np.percentile(tokens, at, method="higher")) for name, at in percentiles.items()},
        tokens=int(tokens.sum()),
        sources={
            name: f"{len(examples):,} examples, {weight:.1%} of draws" for name, examples, weight in dataset.shares
        },
    )
    has_media = dataset.footprints[:, 1:3].any(axis=1)
    if not has_media.all():
        found.modalities["text"] = np.flatnonzero(~has_media).tolist()
    for index, example in decodable(dataset, np.flatnonzero(has_media).tolist(), found.bad_rows):
        chat = dataset.chat(index)
        try:
            whole = processor.prepare(chat, _UNLIMITED, generation_prompt=generation_prompt)
        except Exception as error:
            found.bad_rows.append(dataset.blame(index, cause_of(error)))
            continue
        found.modalities.setdefault(" + ".join(sorted({media.kind for media in chat.media})), []).append(index)
        if whole.footprint != example.footprint:
            found.shrunk[index] = dataset.blame(index, f"from {len(whole):,} to {len(example):,} tokens")
    _plan_one_pass(planner, found)
    return found


def decodable(dataset: Dataset, indices: Sequence[int], bad_rows: list[str]) -> Iterator[tuple[int, Example]]:
    """Decode as a step does, a few examples at a time. Those that fail go to `bad_rows`."""
    entries = [Entry(index, *dataset.footprints[index].tolist()) for index in indices]
    for row in tqdm(in_order(entries, _DECODED_AT_ONCE), desc="Decoding media", delay=2, disable=None):
        examples = {}
        for entry in row.entries:
            try:
                examples[entry.example] = dataset[entry.example]
            except DataChanged:
                raise
            except UserError as error:
                bad_rows.append(str(error))
        causes = _decoding_failures(list(examples.values()), dataset)
        for at, (index, example) in enumerate(examples.items()):
            if at in causes:
                bad_rows.append(dataset.blame(index, causes[at]))
            else:
                yield index, example


def _decoding_failures(examples: Sequence[Example], dataset: Dataset) -> dict[int, str]:
    causes: dict[int, str] = {}
    try:
        for array in jax.tree.leaves(collate([examples], bucket_for([examples]), dataset.config)):
            try:
                if isinstance(array, LazyArray):
                    array.decode([()])
            except BrokenMedia as error:
                causes |= {at: cause for (_, at), cause in error.causes.items()}
    except Exception as error:  # it names no example, so each is tried alone
        if len(examples) == 1:
            return {0: cause_of(error)}
        return {at: cause for at, one in enumerate(examples) for cause in _decoding_failures([one], dataset).values()}
    return causes


def _plan_one_pass(planner: Planner, found: Survey) -> None:
    uses, real, examples = collections.Counter[Bucket](), 0, 0
    for plan in itertools.islice(planner.plans(), _STEPS_PLANNED):
        indices = [index for row in plan.rows for index in row]
        uses[plan.bucket] += 1
        real, examples = real + int(planner.dataset.footprints[indices, 0].sum()), examples + len(indices)
        if plan.next_position.epoch:
            break
    found.steps = round(uses.total() * len(planner.dataset) / examples)
    found.packing_efficiency = real / sum(planner.rows * bucket.tokens * count for bucket, count in uses.items())
    found.buckets = {bucket: uses[bucket] / uses.total() for bucket in planner.buckets}
