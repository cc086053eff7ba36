from fractions import Fraction

import av
import numpy as np
import pytest

from omni_jax.inputs.pixels import to_patches
from omni_jax.inputs.video import read_tubelets, video_grid
from tests.inputs.media import CONFIG, RELEASED_CONFIG, sampled, write_video
from tests.support import FIXTURES

VISION = CONFIG.vision
FOUR_SECONDS = FIXTURES / "cases" / "four_seconds.mp4"


@pytest.mark.parametrize(
    ("width", "height", "grid"), [(512, 512, (32, 32)), (640, 480, (28, 36)), (1920, 1080, (24, 42))]
)
def test_grids_keep_the_aspect(width, height, grid):
    assert video_grid(height, width, RELEASED_CONFIG.vision) == grid


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_sampled_frames_equal_those_of_a_plain_decode(tmp_path, name):
    path = write_video(
        tmp_path / name, 100, rate=30, codec="libx264", options={"g": "24", "bf": "3", "b_strategy": "0"}
    )
    video = sampled(path)
    labels, tubelets = zip(*video.tubelets(VISION), strict=True)
    assert labels[1] == "Frame 3 sampled at 1.29 seconds and frame 4 sampled at 1.95 seconds: "
    with av.open(str(path)) as container:
        frames = [to_patches(frame.to_ndarray(format="rgb24"), video.grid, VISION) for frame in container.decode()]
    expected = [np.hstack([frames[a], frames[b]]) for a, b in ((0, 19), (39, 59), (79, 99))]
    np.testing.assert_array_equal(read_tubelets(tubelets, VISION), expected)
    np.testing.assert_array_equal(read_tubelets(tubelets[2:3], VISION), expected[2:3])


@pytest.mark.parametrize(
    ("rule", "times"),
    [
        ({}, "0.00 0.56 1.12 1.68 2.24 2.81 3.37 3.93"),
        ({"fps": 0.8}, "0.00 1.95 3.93"),
        ({"fps": 0.1}, "0.00"),
        ({"most": 4}, "0.00 1.29 2.61 3.93"),
        ({"spacing": "nearest"}, "0.00 0.49 0.99 1.49 1.98 2.48 2.97 3.46"),
    ],
)
def test_frames_follow_the_rule(rule, times):
    assert " ".join(f"{time:.2f}" for time in sampled(FOUR_SECONDS, **rule).seconds) == times


def test_a_thinned_video_has_the_frames_of_a_lower_limit():
    thinned, limited = sampled(FOUR_SECONDS).thinned(6), sampled(FOUR_SECONDS, most=6)
    assert (thinned.frames, thinned.seconds) == (limited.frames, limited.seconds)


def test_a_constant_rate_counts_whole_milliseconds(tmp_path):
    video = sampled(write_video(tmp_path / "a.mkv", 241, rate=Fraction(24000, 1001)))
    assert video.seconds[-1] == 240 * 41 / 1000


def test_a_variable_rate_uses_presentation_times(tmp_path):
    path = write_video(tmp_path / "a.mkv", 4, rate=10, milliseconds=[0, 100, 200, 5000])
    assert sampled(path).seconds == pytest.approx((0, 0.1, 0.2, 5))


def test_one_frame_makes_a_tubelet(tmp_path):
    ((_, tubelet),) = sampled(write_video(tmp_path / "a.mp4", 1, codec="libx264")).tubelets(VISION)
    np.testing.assert_array_equal(*np.hsplit(read_tubelets([tubelet], VISION)[0], 2))


def test_a_long_video_is_covered_to_its_end(tmp_path):
    video = sampled(write_video(tmp_path / "a.mkv", 301))
    assert (len(video.frames), video.seconds[0], video.seconds[-1]) == (256, 0, 150)


def test_a_rotated_video_stands_upright(tmp_path):
    video = sampled(write_video(tmp_path / "a.mp4", 1, codec="libx264", rotation=90))
    assert video.grid == (8, 4)
    ((_, tubelet),) = video.tubelets(VISION)
    brightest = read_tubelets([tubelet], VISION)[0].mean(axis=1).argmax()
    assert brightest == 26  # turned anticlockwise, the top left corner is the bottom left patch
