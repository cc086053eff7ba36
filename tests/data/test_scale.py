"""Peak memory on large inputs, each in a process of its own, and the growth of indexing time."""

import json
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.data.forms import opened
from tests.inputs.media import row
from tests.support import write_jsonl

pytestmark = pytest.mark.slow

_DECODE = """
import pathlib, re, sys
from omni_jax.data.dataset import open_dataset
from omni_jax.data.plans import Planner
from omni_jax.data.survey import survey
from tests.inputs.media import RELEASED_CONFIG, ROOMY, processor
using = processor(RELEASED_CONFIG)
planner = Planner(open_dataset(sys.argv[1], using, ROOMY), rows=1, limits=ROOMY, packing=False, seed=None)
assert not survey(planner, using).bad_rows
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def peak_bytes(folder, **media):
    """To index and decode a chat at the released model's sizes."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    command = [sys.executable, "-c", _DECODE, write_jsonl(folder / "a.jsonl", [row(**media)])]
    return 1024 * int(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def write_long_video(path, seconds, width, height, rate):
    """Two seconds are encoded, and their packets repeated."""
    short = path.with_stem("short")
    with av.open(str(short), "w") as container:
        stream = container.add_stream("libx264", rate=rate, width=width, height=height, options={"preset": "veryfast"})
        for index in range(2 * rate):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((height, width, 3), index, np.uint8))))
        container.mux(stream.encode(None))
    with av.open(str(short)) as original, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(original.streams.video[0])
        packets = [packet for packet in original.demux() if packet.size]
        for start in range(0, seconds, 2):
            for packet in packets:
                copy, shift = av.Packet(bytes(packet)), int(start / packet.time_base)
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
                container.mux(copy)
    return path


def test_a_two_hour_video_takes_under_2_gb(tmp_path):
    assert peak_bytes(tmp_path, video=write_long_video(tmp_path / "a.mp4", 7200, 640, 360, 5)) < 2e9


def test_a_rotated_transparent_100_megapixel_scan_takes_under_2_gb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGBA", (12_500, 8_000), (9, 9, 9, 128)).save(tmp_path / "a.png", exif=exif, compress_level=1)
    assert peak_bytes(tmp_path, image=tmp_path / "a.png") < 2e9


def test_indexing_takes_linear_time_and_then_none(tmp_path):
    def seconds(path):
        start = time.process_time()
        opened(path)
        return time.process_time() - start

    for name, rows in (("first", 1), ("small", 4000), ("large", 32_000)):
        (tmp_path / f"{name}.jsonl").write_text((json.dumps(row()) + "\n") * rows)
    _, small, large, again = (seconds(tmp_path / f"{name}.jsonl") for name in ("first", "small", "large", "large"))
    assert large < 2 * 8 * small and again < large / 20
