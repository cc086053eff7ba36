import base64
import io
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from launch import check as command
from omni_jax.api import datasets
from omni_jax.api.check import CheckSettings, check, count_tokens
from omni_jax.data import lazy
from omni_jax.errors import UserError
from omni_jax.inputs import audio, image, video
from omni_jax.inputs import processor as processing
from tests.inputs.media import processor, row, write_image
from tests.support import CHATS, CHECKPOINT, REFERENCE, read_jsonl, write_jsonl

MARKUP = "<script>alert(1)</script><img src=x>&amp;<|im_end|></mark></pre>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The reference checkpoint without its weights."""
    folder = tmp_path_factory.mktemp("model") / "checkpoint"
    return str(shutil.copytree(CHECKPOINT, folder, ignore=shutil.ignore_patterns("*.safetensors*")))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.open, self.tags, self.pictures, self.text = [], set(), [], {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.pictures.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))))
        elif tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        for tag in self.open:
            self.text[tag] = self.text.get(tag, "") + data


def test_the_report_counts_what_training_would_see(model, tmp_path):
    found = check(CheckSettings(model=model, data=str(CHATS), seq_len=512, batch_size=2, output=str(tmp_path)))
    lengths = [len(chat["token_ids"]) for chat in read_jsonl(REFERENCE / "expected.jsonl")]
    assert (found.tokens, found.lengths["shortest"], found.lengths["longest"]) == (sum(lengths), 28, max(lengths))
    counts = {"text": 3, "image": 4, "audio": 2, "video": 1, "audio + video": 1, "audio + image": 1}
    assert {name: len(examples) for name, examples in found.modalities.items()} == counts
    room = sum(2 * bucket.tokens * share * found.steps for bucket, share in found.buckets.items())
    assert found.packing_efficiency == pytest.approx(sum(lengths) / room)
    assert not found.bad_rows and not found.shrunk
    assert Page(tmp_path / "check.html").text["h2"] == "".join(chat["id"] for chat in read_jsonl(CHATS))


def test_the_page_shows_resized_images_marks_replies_and_keeps_text_as_text(model, tmp_path):
    exact, large = write_image(tmp_path / "a.png", 96, 64), write_image(tmp_path / "b.png", 256, 256)
    rows = [
        row(MARKUP, f"é{MARKUP}", image=exact) | {"id": MARKUP},
        row("red " * 90, image=large),
        row(image="<i>.png"),
    ]
    data = write_jsonl(tmp_path / "<u>.jsonl", rows)
    found = check(CheckSettings(model=model, data=str(data), seq_len=240, output=str(tmp_path / "a.html")))
    page = Page(tmp_path / "a.html")
    assert not page.tags & {"script", "i", "u"} and "<i>.png" in page.text["pre"]
    assert page.text["h2"] == f"{MARKUP}2" and f"\n{MARKUP}<|im_end|>" in page.text["pre"]
    assert page.text["mark"] == f"markedé{MARKUP}<|im_end|>red<|im_end|>"  # the legend comes first
    np.testing.assert_array_equal(page.pictures[0], Image.open(exact))
    assert len(page.pictures) == 2 and page.pictures[1].shape[0] < 256
    assert list(found.shrunk) == [1] and "line 2: from " in found.shrunk[1]


def test_the_command_takes_a_recipe_and_finds_a_file_that_breaks_only_when_decoded(model, tmp_path, capsys, request):
    request.addfinalizer(lambda level=datasets.log.level: datasets.log.setLevel(level))
    picture = write_image(tmp_path / "a.png", 60, 60)
    data = write_jsonl(tmp_path / "a.jsonl", [row(audio=REFERENCE / "media/20.wav"), row(image=picture)])
    flags = ["--model", model, "--data", str(data)]
    for recipe in ("lora_h100_8", "grpo_h100_16"):
        command.main(["--config", recipe, *flags])
        assert "Bad rows: 0" in capsys.readouterr().out
    picture.write_bytes(picture.read_bytes()[:500])
    with pytest.raises(UserError, match="2 bad rows"):
        command.main(["--config", "cord_v2", *flags, "--eval_data", str(data)])
    assert f"{data}, line 2: cannot read {picture}" in capsys.readouterr().out


def test_counting_tokens_decodes_nothing(model, monkeypatch):
    monkeypatch.chdir(REFERENCE)
    for module, name in ((image, "_by_strips"), (video, "decode_frames"), (audio, "_mono_blocks")):
        monkeypatch.delattr(module, name)
    files = (read_jsonl(REFERENCE / f"{name}.jsonl") for name in ("chats", "prompts", "expected"))
    for chat, prompt, expected in zip(*files, strict=True):
        assert count_tokens(model, chat) == len(expected["token_ids"])
        assert count_tokens(model, prompt) == expected["prompt_length"]


def test_unused_columns_are_listed_once_by_check_and_by_other_commands(model, tmp_path, caplog):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c", "source": at, "notes": None} for at in range(200)]
    settings = CheckSettings(model=model, data=str(write_jsonl(tmp_path / "a.jsonl", [*rows, row() | {"topic": "d"}])))
    line = "Unused columns, which the model does not see: rejected, source, topic"
    assert str(check(settings)).splitlines().count(line) == 1
    caplog.clear()
    datasets.read_dataset(settings, processor())
    assert caplog.messages == [f"{settings.data}: {line}."]


@pytest.mark.parametrize("stage", ["probe", "decoding"])
def test_a_medium_that_fails_in_an_unforeseen_way_is_a_bad_row(model, tmp_path, monkeypatch, stage):
    def fail_on_odd(original):
        def call(first, *others, **options):
            if "odd.png" in str(first[0].source if stage == "decoding" else first):
                raise OverflowError("unforeseen")
            return original(first, *others, **options)

        return call

    module, name = (processing, "image_size") if stage == "probe" else (lazy, "read_items")
    monkeypatch.setattr(module, name, fail_on_odd(getattr(module, name)))
    rows = [row(image=write_image(tmp_path / f"{name}.png", 60, 60)) for name in ("a", "odd", "b")]
    found = check(CheckSettings(model=model, data=str(write_jsonl(tmp_path / "a.jsonl", rows)), output=str(tmp_path)))
    assert found.examples == 2 and len(found.bad_rows) == 1
    assert "line 2: " in found.bad_rows[0] and "unforeseen" in found.bad_rows[0]
