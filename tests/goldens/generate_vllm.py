"""Write vllm.json: the prompt ids that vLLM's chat renderer gives, through its own media loaders and processor.

Run `python -m tests.goldens.generate_vllm` in an environment that has vLLM, torchaudio and av.
It needs no GPU and no weights.
The config is the released one. The tokenizer and the chat template are the reference checkpoint's.
"""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.renderers import ChatParams
from vllm.renderers.registry import renderer_from_config

from tests.goldens.vllm_prompts import as_runs, write_prompts

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "fixtures"
# vLLM reads config.json through the checkpoint's own code, which the fixtures do not have.
_CONFIGURATION = """
from transformers import PreTrainedConfig

class NemotronH_Nano_Omni_Reasoning_V3_Config(PreTrainedConfig):
    model_type = "NemotronH_Nano_Omni_Reasoning_V3"

    def __init__(self, **fields):
        parts = {name: fields.pop(name, {}) for name in ("llm_config", "vision_config", "sound_config")}
        super().__init__(**fields)
        for name, part in parts.items():
            setattr(self, name, PreTrainedConfig(**part))
        self.text_config = self.llm_config
"""


def make_renderer(folder):
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(FIXTURES / "reference" / "checkpoint" / file, folder)
    shutil.copy(FIXTURES / "released" / "config.json", folder)
    (folder / "configuration.py").write_text(_CONFIGURATION)
    model = ModelConfig(
        str(folder),
        trust_remote_code=True,
        max_model_len=131_072,
        allowed_local_media_path=str(folder),
        mm_processor_cache_gb=0,
    )
    return renderer_from_config(VllmConfig(model_config=model, device_config=DeviceConfig("cpu")))


def prompt_ids(renderer, row, fps, most):
    # With "openai" the template places the media, but is also handed system and assistant turns as lists.
    settings = ChatParams(
        chat_template_content_format="openai" if len(row["messages"]) == 1 else "string",
        chat_template_kwargs={"add_generation_prompt": True, **row.get("chat_template_kwargs", {})},
        media_io_kwargs={"video": {"fps": fps, "num_frames": most}},
    )
    _, (prompt,) = renderer.render_chat([row["messages"]], settings)
    return prompt["prompt_token_ids"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        renderer = make_renderer(Path(scratch))
        ids = {name: as_runs(prompt_ids(renderer, *prompt)) for name, prompt in write_prompts(Path(scratch)).items()}
    versions = {name: version(name) for name in ("vllm", "opencv-python-headless", "transformers", "av")}
    (HERE / "vllm.json").write_text(json.dumps({"versions": versions, "prompts": ids}, indent=1) + "\n")
