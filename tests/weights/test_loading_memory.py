import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from omni_jax.config import OmniConfig
from omni_jax.model.omni import Omni
from omni_jax.model.state import weights_of
from omni_jax.weights.files import SINGLE_FILE, save_tensors
from omni_jax.weights.names import tensors
from tests.support import RELEASED

LOAD = """
import re, sys, jax
from omni_jax import MeshShape, ScoreSettings
from omni_jax.api.session import open_session
with open_session(ScoreSettings(model=sys.argv[1], mesh=MeshShape(1, int(sys.argv[2])))) as session:
    model = jax.block_until_ready(session.source.load(session.execution))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
def test_loading_over_4_gb_takes_little_more_than_the_weights(small_model, tmp_path):
    config = {"llm_config": json.loads((RELEASED / "config.json").read_text())["llm_config"]}
    config["llm_config"]["hybrid_override_pattern"] = "ME"
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).symlink_to(f"{small_model}/{name}")
    listed = tensors(weights_of(Omni(OmniConfig.from_folder(tmp_path))))
    file = tmp_path / SINGLE_FILE
    save_tensors({tensor.name: np.zeros(tensor.shape, ml_dtypes.bfloat16) for tensor in listed}, file)
    try:
        for devices in ("1", "4"):
            peak = 1024 * int(subprocess.check_output([sys.executable, "-c", LOAD, tmp_path, devices]))
            print(f"{peak / 1e9:.2f} GB for {file.stat().st_size / 1e9:.2f}")
            assert 4e9 < file.stat().st_size < peak < file.stat().st_size + 1.5e9
    finally:
        file.unlink()
