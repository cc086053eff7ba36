import gc
import logging
import os
from pathlib import Path

import jax
import pytest

from omni_jax.demo.model import write_model
from omni_jax.sharding import MeshShape, make_mesh

# Tests spend their time compiling, not running. The commands that they start inherit these.
_CACHE = Path(__file__).parents[1] / ".test_cache"
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"))
os.environ |= {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(_CACHE)}
_QUICK_COMPILES = "--xla_backend_optimization_level=0"  # half the time to compile, and twice the time to run
_OTHER_FLAGS = os.environ.get("XLA_FLAGS", "").replace(_QUICK_COMPILES, "").strip()
os.environ["XLA_FLAGS"] = f"{_OTHER_FLAGS} {_QUICK_COMPILES}".strip()
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_compilation_cache_dir", str(_CACHE / "omni_jax" / "xla"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.5)


@pytest.fixture(autouse=True)
def one_device_mesh():
    with jax.set_mesh(make_mesh(MeshShape(1, 1, 1))):
        yield


@pytest.fixture(autouse=True)
def usual_log_levels():
    """A command's `main` sets them for the rest of its process."""
    yield
    for name in ("omni_jax", "omni_jax.api.datasets"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def optimised_commands(monkeypatch):
    """For commands that run long enough to repay a full compile, which is also what users get."""
    monkeypatch.setenv("XLA_FLAGS", _OTHER_FLAGS)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Three layers, which compile in a third of the reference checkpoint's time."""
    return write_model(tmp_path_factory.mktemp("small_model"))


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled CPU kernel maps memory, and XLA aborts when a Linux process reaches 65,530 mappings."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()
