import pytest

from omni_jax.api.export import ExportSettings, export
from tests.weights.runs import EVERY_LAYER, write_run


@pytest.fixture(scope="session")
def lora_run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("lora") / "run", lora=EVERY_LAYER)


@pytest.fixture(scope="session")
def peft_folder(lora_run):
    export(ExportSettings(model=str(lora_run), output=str(lora_run.parent / "peft"), format="peft"))
    return lora_run.parent / "peft"
