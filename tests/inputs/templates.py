"""The reference tokenizer under other chat templates."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

from omni_jax.inputs.processor import Processor
from tests.inputs.media import CONFIG
from tests.support import CHECKPOINT

# It ignores tools and calls, and keeps only the last message's reasoning.
REFERENCE_TEMPLATE = (CHECKPOINT / "chat_template.jinja").read_text()
REASONING_TEMPLATE = Path(__file__).with_name("reasoning_template.jinja").read_text()
TEXT_TEMPLATE = r"""
{%- for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}{% endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
"""


@functools.cache
def with_template(text):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(CHECKPOINT / "tokenizer.json", folder)
        Path(folder, "chat_template.jinja").write_text(text)
        processor = Processor(Path(folder), CONFIG)
        assert processor.fingerprint  # it reads the folder
    return processor


def supervised(example, using):
    edges = np.flatnonzero(np.diff(example.loss_mask, prepend=False, append=False)).reshape(-1, 2)
    return [using.decode(example.token_ids[start:end]) for start, end in edges]
