"""The prompts whose ids are compared with vLLM's, at the released model's sizes. Both sides write these same files."""

import itertools
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image

NTSC, FILM = Fraction(30_000, 1001), Fraction(24_000, 1001)


def as_runs(ids):
    """As "18x256" for 256 times the id 18."""
    counted = ((id_, len(list(run))) for id_, run in itertools.groupby(ids))
    return " ".join(f"{id_}x{count}" if count > 1 else str(id_) for id_, count in counted)


def _sound_packets(container, seconds, codec, rate):
    stream = container.add_stream(codec, rate=rate, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, round(seconds * rate)), np.float32), format="flt", layout="mono")
    frame.rate, frame.pts = rate, 0
    return [*stream.encode(frame), *stream.encode(None)]


def _video(path, frames, rate, size=(64, 36), sound_seconds=0.0, jitter=0, hidden=0):
    """`jitter` moves frames by up to so many milliseconds. An edit list hides the first `hidden` frames."""
    codec = {".webm": "libvpx", ".avi": "mpeg4"}.get(path.suffix, "libx264")
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=rate, width=size[0], height=size[1], pix_fmt="yuv420p")
        if jitter:
            stream.codec_context.time_base = Fraction(1, 1000)
        sound_codec = "libopus" if path.suffix == ".webm" else "aac"
        packets = _sound_packets(container, sound_seconds, sound_codec, 48_000) if sound_seconds else []
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((size[1], size[0], 3), number % 256, np.uint8), "rgb24")
            frame.pts = round(1000 * number / rate) + 7 * number % jitter if jitter else number - hidden
            packets += stream.encode(frame)
        container.mux([*packets, *stream.encode(None)])
    return {"type": "video_url", "video_url": {"url": path.as_uri()}}


def _image(path, width, height):
    Image.new("RGB", (width, height), "teal").save(path)
    return {"type": "image_url", "image_url": {"url": path.as_uri()}}


def _audio(path, seconds, rate=16_000, channels=1):
    if path.suffix == ".wav":
        with wave.open(str(path), "wb") as file:
            file.setparams((channels, 2, rate, 0, "NONE", ""))
            file.writeframes(bytes(2 * channels * round(seconds * rate)))
    else:
        with av.open(path, "w") as container:
            container.mux(_sound_packets(container, seconds, path.suffix[1:], rate))
    return {"type": "audio_url", "audio_url": {"url": path.as_uri()}}


def write_prompts(folder):
    """By name: a row, and the frames a second and the most frames to take."""

    def ask(*parts, fps=2, most=256, **fields):
        content = [*parts, {"type": "text", "text": "what is the price of this pump?"}]
        return {"messages": [{"role": "user", "content": content}], **fields}, fps, most

    turns = [("system", "Be brief."), ("user", "two bolts?"), ("assistant", "a bell"), ("user", " café \n 12.50 € ")]
    images = {
        size: _image(folder / f"{size[0]}x{size[1]}.png", *size)
        for size in [(1, 1), (64, 32), (528, 528), (640, 480), (1920, 1080), (3000, 40), (4000, 3000)]
    }
    video, tone = _video(folder / "30.mp4", 120, 30), _audio(folder / "1.wav", 1)
    return {
        "text": ask(),
        "text, no thinking": ask(chat_template_kwargs={"enable_thinking": False}),
        "text, several turns": ({"messages": [{"role": role, "content": text} for role, text in turns]}, 2, 256),
        **{f"image, {width} x {height}": ask(part) for (width, height), part in images.items()},
        "three images": ask(images[64, 32], images[1920, 1080], images[640, 480]),
        "audio, 1 s": ask(tone),
        "audio, 10 s": ask(_audio(folder / "10.wav", 10)),
        "audio, 30.01 s": ask(_audio(folder / "30.wav", 30.01)),
        "audio, 61 s": ask(_audio(folder / "61.wav", 61)),
        "audio, 44.1 kHz stereo": ask(_audio(folder / "stereo.wav", 2.57, 44_100, 2)),
        "audio, FLAC": ask(_audio(folder / "a.flac", 3.3, 48_000)),
        "audio, MP3": ask(_audio(folder / "a.mp3", 2.5, 44_100)),
        "video, 30 a second": ask(video),
        "video, 30 a second, 1 taken": ask(video, fps=1),
        "video, 30 a second, at most 5": ask(video, most=5),
        "video, 29.97 a second": ask(_video(folder / "ntsc.mp4", 299, NTSC)),
        "video, 25 a second, upright": ask(_video(folder / "25.mov", 88, 25, (36, 64))),
        "video, 25 a second, AVI": ask(_video(folder / "25.avi", 63, 25, (64, 48))),
        "video, 24 a second, MKV": ask(_video(folder / "24.mkv", 72, 24, (48, 48))),
        "video, 23.976 a second, MKV": ask(_video(folder / "film.mkv", 130, FILM)),
        "video, 30 a second, MPEG-TS": ask(_video(folder / "30.ts", 90, 30)),
        "video, 30 a second, a fifth of a second": ask(_video(folder / "short.mp4", 6, 30)),
        "video, 30 a second, with jitter": ask(_video(folder / "phone.mp4", 100, 30, jitter=9)),
        "video, 30 a second, trimmed": ask(_video(folder / "trimmed.mp4", 100, 30, hidden=20)),
        "video, 30 a second, MP4 with longer sound": ask(_video(folder / "sound.mp4", 90, 30, sound_seconds=3.5)),
        "video, 30 a second, WebM with longer sound": ask(_video(folder / "a.webm", 90, 30, sound_seconds=3.03)),
        "video, 30 a second, WebM with much longer sound": ask(_video(folder / "b.webm", 90, 30, sound_seconds=5)),
        "two videos": ask(video, _video(folder / "second.mp4", 50, 25)),
        "audio, video and image": ask(tone, video, images[640, 480]),
    }
