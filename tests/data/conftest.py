import numpy as np
import pytest

from omni_jax.data.dataset import open_dataset
from omni_jax.inputs.example import Limits
from tests.inputs.media import processor, row, write_image, write_video, write_wav
from tests.support import write_jsonl


@pytest.fixture(autouse=True, scope="module")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, own_cache):
    """200 examples of random sizes and modalities, for rows of 317 tokens."""
    folder, rng = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
    files = {
        "image": [write_image(folder / f"{at}.bmp", *rng.integers(1, 400, 2)) for at in range(30)],
        "video": [write_video(folder / f"{frames}.mkv", frames) for frames in (1, 4, 9)],
        "audio": [write_wav(folder / f"{at}.wav", int(rng.integers(400, 60_000))) for at in range(10)],
    }
    rows = [
        row("red " * rng.integers(1, 30), **{kind: rng.choice(files[kind]) for kind in files if rng.random() < 0.3})
        for _ in range(200)
    ]
    return open_dataset(write_jsonl(folder / "chats.jsonl", rows), processor(), Limits(317))
