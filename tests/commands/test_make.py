"""Which Python `make` builds .venv with, among stand-in programs on a PATH of their own."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WANTED = (ROOT / ".python-version").read_text().strip()
# It answers the two questions that make asks, and its environments hold a copy of it.
PYTHON = """#!/bin/sh
case "$1 $2" in
    "-c "*assert*"'VERSION'"*) echo "$0" ;;
    "-c "*assert*) exit 1 ;;
    "-c "*) echo VERSION ;;
    "-m venv")
        for folder; do :; done
        if [ "$3" = --clear ]; then rm -rf "$folder"; fi
        mkdir -p "$folder/bin" && cp "$0" "$folder/bin/python" && cp "$HOME/pip" "$folder/bin"
        touch "$folder/pyvenv.cfg" ;;
esac
"""
PIP = """#!/bin/sh
case "$*" in
    *" uv") cp "$HOME/uv" "${0%pip}uv" ;;
    *) "${0%pip}python" -c version >> "$HOME/installs" ;;
esac
"""
UV = f"""#!/bin/sh
case "$*" in *"--python {WANTED} "*) echo "$HOME/downloaded" ;; *) exit 1 ;; esac
"""


class Machine:
    """Its python3 is 3.15."""

    def __init__(self, home):
        self.home = home
        for folder in ("bin", "tools"):
            (home / folder).mkdir()
        for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt", "tools/find_python.sh"):
            shutil.copy(ROOT / name, home / name)
        for name in ("make", "cat", "cp", "mkdir", "mktemp", "rm", "touch"):
            (home / "bin" / name).symlink_to(shutil.which(name))
        self.add("pip", PIP)
        self.add_python("bin/python3", "3.15")
        self.add_python("downloaded", WANTED)

    def add(self, name, text):
        (self.home / name).write_text(text)
        (self.home / name).chmod(0o755)

    def add_python(self, name, version):
        self.add(name, PYTHON.replace("VERSION", version))

    def install(self, *settings):
        environment = {"PATH": str(self.home / "bin"), "HOME": str(self.home)}
        command = ["make", "install", *settings]
        return subprocess.run(command, cwd=self.home, env=environment, capture_output=True, text=True)

    @property
    def installs(self):
        """The version of each Python that the project was installed for."""
        return (self.home / "installs").read_text().split()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("name", [f"python{WANTED}", "python3"])
def test_the_wanted_python_is_found_on_the_path_and_installed_for_once(machine, name):
    machine.add_python(f"bin/{name}", WANTED)
    assert [machine.install().returncode for _ in range(2)] == [0, 0]
    assert machine.installs == [WANTED]


@pytest.mark.parametrize("place", ["bin/uv", "uv"], ids=["on the path", "from pip"])
def test_uv_gets_a_missing_python(machine, place):
    machine.add(place, UV)
    assert machine.install().returncode == 0
    assert machine.installs == [WANTED]


def test_with_no_way_to_get_it_a_line_says_how(machine):
    finished = machine.install()
    assert finished.returncode and not (machine.home / ".venv").exists()
    assert f"uv python install {WANTED}" in finished.stderr.splitlines()[0]


def test_an_environment_that_can_run_the_project_stays(machine):
    machine.add_python(f"bin/python{WANTED}", WANTED)
    machine.add_python("bin/python3.13", "3.13")
    machine.install("PYTHON=python3.13")
    machine.install()
    assert machine.installs == ["3.13"]


def test_an_environment_of_another_python_is_made_anew(machine):
    machine.add_python(f"bin/python{WANTED}", WANTED)
    machine.install("PYTHON=python3")
    (leftover := machine.home / ".venv" / "leftover").touch()
    machine.install()
    assert machine.installs == ["3.15", WANTED] and not leftover.exists()
