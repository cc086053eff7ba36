import os
from pathlib import Path

import jax
import pytest

from omni_jax.sharding import MeshShape, make_mesh

os.environ["JAX_PLATFORMS"] = "cpu"  # for the commands that tests start
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
# Tests spend their time compiling, not running.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.5)


@pytest.fixture(autouse=True)
def one_device_mesh():
    with jax.set_mesh(make_mesh(MeshShape(1, 1, 1))):
        yield
