"""The notebooks, the manual's commands, and a clean install."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import REFERENCE, read_jsonl

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """`sh` and `python` blocks run here. `console` blocks need what a test does not have, such as a GPU."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def succeed(*command, folder, **environment):
    finished = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=1200
    )
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
    return finished.stdout


@pytest.fixture
def workspace(small_model, tmp_path):
    """What the manual assumes: model/, chats.jsonl, prompts.jsonl and media/."""
    shutil.copytree(REFERENCE, tmp_path / "work", ignore=shutil.ignore_patterns("checkpoint"))
    return shutil.copytree(small_model, tmp_path / "work" / "model").parent


def test_importing_the_package_imports_nothing_else():
    succeed(sys.executable, "-c", "import sys, omni_jax; assert 'numpy' not in sys.modules", folder=ROOT)


def test_every_public_name_exists():
    import omni_jax

    assert all(callable(getattr(omni_jax, name)) for name in omni_jax.__all__)


def test_the_model_its_kernels_and_their_benchmark_import_with_little_installed():
    hide = "import sys; sys.modules.update(grain=None, tokamax=None, torch=None, av=None)"
    succeed(sys.executable, "-c", f"{hide}; import benchmarks.gpu, benchmarks.accelerator.ours", folder=ROOT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_manuals_commands_run(page, workspace):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks(page):
        succeed(*(("bash", "-ec") if language == "sh" else (sys.executable, "-c")), code, folder=workspace, PATH=path)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path, tmp_path, optimised_commands):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    last = str(notebook.cells[-1].outputs)
    assert {"1": "says 'red'", "2": "'red'", "3": "image/png"}[path.stem[0]] in last


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.rehearsal)])
def test_a_clean_install_trains_exports_and_generates_from_another_folder(source, workspace, tmp_path):
    """With no constraints file, so on the newest versions that the project allows."""
    uv, environment = (sys.executable, "-m", "uv", "--quiet"), tmp_path / "environment"
    requirement = f"omni-jax @ git+{ROOT.as_uri()}"
    if source == "wheel":
        succeed("git", "clone", ROOT, "clone", folder=tmp_path)
        succeed(*uv, "build", "--wheel", "clone", "--out-dir", "dist", folder=tmp_path)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    succeed(*uv, "venv", "--python", sys.executable, environment, folder=tmp_path)
    succeed(*uv, "pip", "install", "--python", environment, requirement, folder=tmp_path)
    for arguments in (
        "train --config lora_h100_1 --model model --data chats.jsonl --output run --steps 1",
        "export --model run --output exported --format hf",
        "generate --model exported --prompt What? --image media/0.png --max_new_tokens 2 --output reply.jsonl",
    ):
        succeed(environment / "bin" / "omni-jax", *arguments.split(), folder=workspace)
    assert read_jsonl(workspace / "reply.jsonl")[0]["token_ids"]
