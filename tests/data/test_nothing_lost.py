"""Every text, medium and call in a generated row is in its example, or the row is bad.

Each text is a word that occurs once. Rows mix the spellings that are understood with keys and places that are not.
"""

import collections
import json
import random

import pytest

from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from tests.inputs.media import ROOMY
from tests.inputs.templates import REASONING_TEMPLATE, REFERENCE_TEMPLATE, TEXT_TEMPLATE, supervised, with_template
from tests.support import REFERENCE

ROWS = 1000
FILES = {"image": ["0.png", "4.png", "5.png", "15.png", "16.png"], "audio": ["20.wav", "27.wav"], "video": ["35.mkv"]}
ODD_KEYS = ["note", "text", "value", "content", "args", "name", "reasoning", "refusal", "output", "input", "metadata"]


class Author:
    """Writes one row, and remembers what it meant."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.words = []  # that the model must see
        self.replies = []  # (its words, its reasoning or None, whether it is to be learned)
        self.files = []  # (name, the word that it follows, if it is in a tool's result)
        self.notes = []  # columns that must be listed
        self.columns = collections.defaultdict(list)
        self.placing = self.pick("parts", "parts", "bare", "tags")
        self.spelling = self.pick(("role", "content"), ("role", "content"), ("from", "value"))
        self.api = self.pick("chat", "chat", "responses", "anthropic")  # how calls and results are written
        self.unspent = {kind: list(names) for kind, names in FILES.items()}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def word(self):
        self.words.append(f"w{len(self.words)}w")
        return self.words[-1]

    def oddity(self, fields):
        key = self.pick(*ODD_KEYS)
        return fields | {key: self.word()} if self.chance(0.015) and key not in fields else fields

    def file(self, kind, after=None):
        self.files.append((self.unspent[kind].pop(), after))
        return f"media/{self.files[-1][0]}"

    def text_part(self):
        text = self.word()
        return self.oddity({"type": self.pick("text", "input_text"), self.pick("text", "value"): text})

    def content(self, media_share, after=None):
        kind = self.pick("image", "image", "image", "audio", "video")
        if not (self.unspent[kind] and self.chance(media_share)):
            return self.word() if self.chance(0.6) else [self.text_part(), self.word()]
        path = self.file(kind, after)
        if self.placing == "parts":
            part = self.pick({"type": kind, kind: path}, {"type": f"{kind}_url", f"{kind}_url": {"url": path}})
            return [self.oddity(part), self.text_part()]
        self.columns[f"{kind}s"].append(path)
        return [self.text_part(), {"type": kind}] if self.placing == "bare" else f"<{kind}>{self.word()}"

    def message(self, role, content, **more):
        return self.oddity(dict(zip(self.spelling, (role, content), strict=True)) | more)

    def call(self):
        arguments = {self.word(): self.pick(lambda text: text, lambda text: [text])(self.word())}
        key = self.pick("arguments", "arguments", "parameters", "args")
        function = self.oddity({"name": self.word(), key: self.pick(arguments, json.dumps(arguments))})
        return self.pick(function, {"type": "function", "function": function})

    def reply(self, calls):
        first, more, reasoning = len(self.words), {}, None
        content = self.content(0.01)
        if self.chance(0.3):
            reasoning, form = self.word(), self.pick("beside", "tags", "closing tag")
            if form == "beside" or not isinstance(content, str):
                more[self.pick("reasoning_content", "reasoning", "thinking")] = reasoning
            else:
                content = f"{'<think>' * (form == 'tags')}{reasoning}\n</think>\n{content}"
        made, items = [self.call() for _ in range(calls)], []
        if self.api == "responses":
            items = [one | {"type": "function_call"} for one in made]
        elif self.api == "anthropic":
            content = [
                *(content if isinstance(content, list) else [content]),
                *(one | {"type": "tool_use"} for one in made),
            ]
        else:
            more["tool_calls"] = made
        learned = self.chance(0.8)
        if not learned or self.chance(0.2):
            more[self.pick("weight", "loss", "loss_weight", "loss_scale", "train")] = self.pick(int, bool)(learned)
        self.replies.append((self.words[first:], reasoning, learned))
        return [self.message("assistant", content, **more), *items]

    def results(self, contents):
        if self.api == "responses":
            return [self.oddity({"type": "function_call_output", "output": content}) for content in contents]
        if self.api == "anthropic":
            return [self.message("user", [self.oddity({"type": "tool_result", "content": one}) for one in contents])]
        return [self.message("tool", content) for content in contents]

    def row(self):
        turns = [self.message("system", self.content(0.02))] if self.chance(0.3) else []
        for _ in range(self.pick(1, 1, 2, 3)):
            turns.append(self.message("user", self.content(0.3)))
            if calls := self.pick(0, 0, 0, 1, 2):
                turns += self.reply(calls)
                after = self.replies[-1][0][-1]
                turns += self.results([self.content(0.3, after) for _ in range(calls)])
            if self.chance(0.03):
                turns.append(self.message("system", self.word()))
            turns += self.reply(0)
        return self.laid_out(turns) | self.columns | self.other_columns()

    def laid_out(self, turns):
        name = self.pick("messages", "messages", "conversations", "prompt")
        if name != "prompt":
            return {name: turns}
        weights = [turn.keys() & {"weight", "loss", "loss_weight", "loss_scale", "train"} for turn in turns]
        stated = [weight for turn, weight in zip(turns, weights, strict=True) if "assistant" in turn.values()]
        for at, (words, reasoning, learned) in enumerate(self.replies[:-1]):
            self.replies[at] = (words, reasoning, learned and bool(stated[at]))
        return {"prompt": turns[:-1], "completion": turns[-1:]}

    def other_columns(self):
        columns = {}
        if self.chance(0.15):
            columns["system"] = self.word()
        if self.chance(0.15):
            columns[self.pick("tools", "functions")] = [{"name": self.word(), "description": self.word()}]
        if self.chance(0.3):
            self.notes.append(self.pick("source", "rejected", "topic"))
            columns[self.notes[-1]] = "anything"
        if self.chance(0.1) and self.unspent[kind := self.pick(*FILES)]:
            path, name = self.file(kind), self.pick(kind, f"{kind}_path", f"{kind}_2", "attachment", "meta")
            columns[name] = {"file": path} if name == "meta" else path
        return columns


@pytest.mark.parametrize(
    "template", [REASONING_TEMPLATE, REFERENCE_TEMPLATE, TEXT_TEMPLATE], ids=["full", "plain", "text"]
)
def test_all_that_a_row_gives_is_in_its_example_or_the_row_is_bad(template):
    using, read = with_template(template), collections.Counter()
    for seed in range(ROWS):
        row = (author := Author(seed)).row()
        try:
            example = using.prepare(chat := Chat.from_json(row, REFERENCE), ROOMY)
        except UserError:
            continue
        text, learned = using.decode(example.token_ids), "".join(supervised(example, using))
        # A turn whose reasoning the template cannot keep is context.
        lost = {reasoning for _, reasoning, _ in author.replies[:-1] if reasoning and reasoning not in text}
        assert not (lost and template == REASONING_TEMPLATE), row
        assert [word for word in author.words if text.count(word) != 1 and word not in lost] == [], row
        for words, reasoning, is_learned in author.replies:
            assert {word in learned for word in words} == {is_learned and reasoning not in lost}, row
        starts = {span.item.source.name: span.start for span in example.spans}
        assert starts.keys() == {name for name, _ in author.files}, row
        assert all(after in using.decode(example.token_ids[: starts[name]]) for name, after in author.files if after), (
            row
        )
        assert list(chat.unused) == author.notes and "'type'" not in text, row
        read.update(rows=1, media=bool(author.files), calls="tool_call" in text, context=bool(chat.context))
    # Refusing every row would pass too.
    assert min(read["rows"] / 4, read["media"], read["context"]) > 30, read
    assert template != REASONING_TEMPLATE or (read["calls"] > 100 and read["rows"] > ROWS / 2), read
