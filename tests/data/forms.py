"""The reference chats restated in other layouts, and writers for each container."""

import base64
import io
import itertools
import json
import tarfile

import numpy as np

from omni_jax.data.dataset import open_dataset
from omni_jax.data.lazy import read_items
from tests.inputs.media import CONFIG, ROOMY, processor
from tests.support import CHATS, REFERENCE, read_jsonl, write_jsonl

KINDS = ("image", "video", "audio")


def opened(data, using=None, **options):
    return open_dataset(data, using or processor(), ROOMY, **options)


def model_inputs(example):
    """All that the model is given of an example."""
    media = [read_items([span.item], CONFIG)[0] for span in example.spans]
    return [example.token_ids, example.loss_mask, [(span.start, span.tokens) for span in example.spans], *media]


def assert_same_inputs(example, expected):
    for got, want in zip(model_inputs(example), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def turns_of(chat):
    """Each message with its text and its (kind, path) pairs."""
    for message in chat["messages"]:
        parts = message["content"]
        parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
        media = [(part["type"], REFERENCE / part[part["type"]]) for part in parts if part["type"] != "text"]
        yield message, "".join(part.get("text", "") for part in parts), media


def columns(chat, value=str):
    media = [pair for _, _, pairs in turns_of(chat) for pair in pairs]
    return {f"{kind}s": [value(path) for name, path in media if name == kind] for kind in KINDS}


def with_parts(chat, media_part, text_part=lambda text: {"type": "text", "text": text}):
    return [
        message | {"content": [*itertools.starmap(media_part, media), text_part(text)]}
        for message, text, media in turns_of(chat)
    ]


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def openai(chat):
    def part(kind, path):
        if kind == "audio":
            return {"type": "input_audio", "input_audio": {"data": encoded(path), "format": "wav"}}
        url = f"data:image/png;base64,{encoded(path)}" if kind == "image" else path.as_uri()
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}

    return {"messages": with_parts(chat, part)}


def bare_parts(chat, value=str):
    return {"messages": with_parts(chat, lambda kind, path: {"type": kind})} | columns(chat, value)


def embedded(chat):
    return bare_parts(chat, lambda path: {"bytes": path.read_bytes(), "path": path.name})


def indexed_parts(chat):
    backwards = {name: paths[::-1] for name, paths in columns(chat).items()}
    messages = with_parts(chat, lambda kind, path: {"type": kind, "index": backwards[f"{kind}s"].index(str(path))})
    return {"messages": messages} | backwards


def nulls_and_capitals(chat):
    nulls = dict.fromkeys(["text", "index", "url", "image_url", *KINDS])
    messages = with_parts(
        chat,
        lambda kind, path: nulls | {"type": kind, kind: str(path)},
        lambda text: nulls | {"type": "text", "text": text},
    )
    absent = dict.fromkeys(["reasoning_content", "tool_calls", "name", "from"])
    messages = [absent | message | {"role": message["role"].title()} for message in messages]
    return {"messages": messages} | dict.fromkeys(
        ["tools", "images", "conversations", "system", "chat_template_kwargs"]
    )


def bare_strings(chat):
    return {"messages": with_parts(chat, lambda kind, path: {"type": kind, "path": str(path)}, str)}


def nemo_gym(chat):
    messages = with_parts(
        chat,
        lambda kind, path: {"type": f"input_{kind}", f"{kind}_url": str(path)},
        lambda text: {"type": "input_text", "text": text},
    )
    return {"responses_create_params": {"input": messages}}


def tagged(chat, audio_tag="<audio>"):
    tags = {"image": "<image>", "video": "<video>", "audio": audio_tag}
    messages = [
        message | {"content": "".join(f"{tags[kind]}\n" for kind, _ in media) + text}
        for message, text, media in turns_of(chat)
    ]
    return {"messages": messages} | columns(chat)


def llava(chat):
    row, speakers = tagged(chat, "<sound>"), {"user": "human", "assistant": "gpt", "system": "system"}
    turns = [{"from": speakers[turn.pop("role")], "value": turn.pop("content")} | turn for turn in row["messages"]]
    media = {"image": row["images"], "video": row["videos"], "sound": row["audios"]}
    return {"conversations": turns} | {name: paths[0] if len(paths) == 1 else paths for name, paths in media.items()}


def prompt_and_completion(chat):
    *asked, reply = bare_parts(chat)["messages"]
    if len(asked) == 1:
        asked, reply = asked[0]["content"][-1]["text"], reply["content"][0]["text"]
    else:  # a prompt's own replies are otherwise context
        asked = [turn | {"weight": 1} if turn["role"] == "assistant" else turn for turn in asked]
    return {"prompt": asked, "completion": reply} | columns(chat)


LAYOUTS = [openai, bare_parts, indexed_parts, nulls_and_capitals, bare_strings, nemo_gym, tagged, llava]
LAYOUTS += [prompt_and_completion]


def restated(layout):
    return [{"id": chat["id"]} | layout(chat) for chat in read_jsonl(CHATS)]


def write_array(path, rows):
    path.write_text("\ufeff" + json.dumps(rows, indent=1, ensure_ascii=False), "utf-8", newline="\r\n")
    return path


def write_parquet(path, rows, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, **{"row_group_size": 5} | options)
    return path


def write_records(path, rows):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for row in rows:
        writer.write(json.dumps(row).encode())
    writer.close()
    return path


def write_tar(path, files):
    """`files` maps names to bytes, or to values to store as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def write_samples(path, rows):
    return write_tar(path, {f"{at}.json": row for at, row in enumerate(rows)})


WRITERS = {
    "jsonl": write_jsonl,
    "json": write_array,
    "parquet": write_parquet,
    "array_record": write_records,
    "tar": write_samples,
}
