import json
import logging
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from omni_jax.errors import UserError
from omni_jax.ops.kernels import Kernels
from omni_jax.ops.selection import KernelRequest
from omni_jax.ops.tuning import choice, store, trials, tuned_kernels
from omni_jax.ops.workload import Workload
from tests.ops.tuning.pretend import SMALL, Pretend

SECOND_WINS, FIRST_WINS = {"first": 2, "second": 1, "xla": 5}, {"first": 1, "second": 2, "xla": 5}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "omni_jax" / "kernels"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(SECOND_WINS, "second"), ({"first": 2, "xla": 1}, "xla"), ({"first": 1, "second": 0.99, "xla": 5}, "first")],
)
def test_the_clearly_fastest_serves(seconds, expected):
    assert Pretend(seconds).choose() == expected


def test_a_wrong_kernel_gives_way_to_the_next_best_and_every_start_says_so(caplog):
    for _ in range(2):
        caplog.clear()
        assert Pretend(SECOND_WINS, wrong=("second",)).choose() == "first"
        assert "KERNEL CHECK FAILED" in caplog.text and "second for scan, as its relative error" in caplog.text


def test_a_cached_choice_is_checked_but_not_timed(caplog):
    Pretend(SECOND_WINS).choose()
    later = Pretend(FIRST_WINS)
    assert (later.choose(), later.ran, later.timed) == ("second", {"second", "xla"}, False)
    assert Pretend(SECOND_WINS, wrong=("second",)).choose() == "first"
    assert "KERNEL CHECK FAILED: second" in caplog.text


def test_other_inputs_libraries_or_code_are_timed_anew(monkeypatch, tmp_path):
    assert Pretend(SECOND_WINS).choose() == "second"
    assert Pretend(FIRST_WINS).choose(dtype="bfloat16") == "first"
    files = {store.choice_file("scan", ["xla"], [])}
    monkeypatch.setattr(store.importlib.metadata, "version", lambda _: "99")
    files.add(store.choice_file("scan", ["xla"], []))
    monkeypatch.setattr(store, "_OPS", tmp_path)
    for code in ("old", "new"):
        (tmp_path / "kernel.py").write_text(code)
        files.add(store.choice_file("scan", ["xla"], []))
    assert len(files) == 4


def test_a_damaged_cache_is_rebuilt(cache):
    Pretend(SECOND_WINS).choose()
    (file,) = cache.iterdir()
    for damage in (b"", b"\xff", b"[]", b'{"kernel": "gone", "faults": {}}', b'{"kernel": "xla", "faults": 1}'):
        file.write_bytes(damage)
        assert store.read_choice(file, list(FIRST_WINS)) is None
    assert Pretend(FIRST_WINS).choose() == json.loads(file.read_text())["kernel"] == "first"


def test_a_cache_that_cannot_be_written_does_not_stop_the_job(cache, caplog):
    cache.parent.write_text("a file in the folder's place")
    assert Pretend(SECOND_WINS).choose() == "second"
    assert "Cannot keep" in caplog.text


def test_a_flag_comes_before_the_run_and_the_run_before_the_cache(caplog):
    Pretend(SECOND_WINS).choose()
    resumed = Pretend(SECOND_WINS)
    assert (resumed.choose(resumed="first"), resumed.ran, resumed.timed) == ("first", {"first", "xla"}, False)
    assert Pretend(SECOND_WINS).choose(resumed="xla") == "xla"
    assert not caplog.text
    assert Pretend(SECOND_WINS).choose(asked="first", resumed="second") == "first"
    assert Pretend(SECOND_WINS).choose(asked="xla", resumed="second") == "xla"
    assert caplog.text.count("Rounding will differ") == 2


@pytest.mark.parametrize("wanted", [{"asked": "first"}, {"resumed": "first"}, {"resumed": "gone"}])
def test_a_wanted_kernel_that_cannot_serve_is_replaced_loudly(wanted, caplog):
    assert Pretend(FIRST_WINS, wrong=("first",)).choose(**wanted) == "second"
    assert f"{next(iter(wanted.values()))} for scan" in caplog.text


@pytest.mark.parametrize("path", ["asked", "resumed", "cached", "timed"])
def test_a_kernel_that_hangs_has_been_named(path, caplog):
    class Hanging(Pretend):
        def scan(self, *arguments, kernel, **options):
            if kernel == "first":
                raise KeyboardInterrupt
            return super().scan(*arguments, kernel=kernel, **options)

    if path == "cached":
        Pretend(FIRST_WINS).choose()
    with caplog.at_level(logging.INFO, "omni_jax"), pytest.raises(KeyboardInterrupt):
        Hanging(FIRST_WINS).choose(**{path: "first"} if path in ("asked", "resumed") else {})
    assert "first for scan" in caplog.messages[-1] and "--kernels.scan xla" in caplog.messages[-1]


def test_a_kernel_that_breaks_the_device_ends_the_job_with_its_name(cache, caplog, monkeypatch):
    def block_until_ready(arrays):
        if "KERNEL CHECK FAILED: second for scan, as it raised RuntimeError" in caplog.text:
            raise RuntimeError("the context is lost")
        return arrays

    assert Pretend(SECOND_WINS, crashing=("first",)).choose(dtype="bfloat16") == "second"  # the device survives
    kept = list(cache.iterdir())
    monkeypatch.setattr(trials.jax, "block_until_ready", block_until_ready)
    with pytest.raises(UserError, match=r"second for scan left the device unusable.*--kernels\.scan xla"):
        Pretend(SECOND_WINS, crashing=("second",)).choose()
    assert list(cache.iterdir()) == kept


def test_nothing_is_cached_if_the_xla_form_fails(cache):
    assert Pretend(SECOND_WINS, crashing=("xla",)).choose() == "xla"
    assert not cache.exists()


def test_the_cpu_checks_and_times_nothing(monkeypatch, cache):
    for name in ("run_trials", "first_named", "cases_for"):
        monkeypatch.delattr(choice, name)
    for resumed in (None, Kernels()):
        assert tuned_kernels(SMALL, "float32", KernelRequest(), Workload(8, 4096, True), resumed) == Kernels()
    assert not cache.exists()


@pytest.mark.slow
def test_hosts_agree_whatever_each_has_found(tmp_path):
    def scene(seconds, cache, **more):
        return {"seconds": seconds, "cache": str(tmp_path / cache), **more}

    scenes = [
        (scene(FIRST_WINS, "a"), scene({"first": 4, "second": 3, "xla": 5}, "b")),  # the slower host sets the pace
        (scene(FIRST_WINS, "c"), scene(FIRST_WINS, "b")),  # only one has a cache
        (scene(SECOND_WINS, "d"), scene(SECOND_WINS, "e", wrong=["second"])),
        (scene(FIRST_WINS, "d"), scene(FIRST_WINS, "b")),  # their caches differ
    ]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "tests.ops.tuning.pretend", f"127.0.0.1:{probe.getsockname()[1]}"]
    hosts = [
        subprocess.Popen([*command, str(index), json.dumps(own)], stdout=subprocess.PIPE, cwd=Path(__file__).parents[3])
        for index, own in enumerate(zip(*scenes, strict=True))
    ]
    try:
        chosen = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert chosen == [["second", "second", "first", "first"]] * 2
