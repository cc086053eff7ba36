"""Small media files and chats for the tests of inputs and data."""

import functools
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from omni_jax.config import FrameRule, OmniConfig
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Limits
from omni_jax.inputs.processor import Processor
from omni_jax.inputs.source import VIDEO, Media
from omni_jax.inputs.video import sample_video
from tests.support import CHECKPOINT, REFERENCE, RELEASED

CONFIG = OmniConfig.from_folder(CHECKPOINT)
RELEASED_CONFIG = OmniConfig.from_folder(RELEASED)
ROOMY = Limits(1 << 18)


@functools.cache
def processor(config=CONFIG):
    return Processor(CHECKPOINT, config)


def row(question="what", answer="red", **media):
    """One exchange. `media` maps a kind to a source or a list of them."""
    parts = [
        {"type": kind, kind: source if isinstance(source, bytes) else str(source)}
        for kind, sources in media.items()
        for source in (sources if isinstance(sources, list) else [sources])
    ]
    content = [*parts, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]}


def prepare(chat, limits=ROOMY, using=None, **options):
    return (using or processor()).prepare(Chat.from_json(chat, REFERENCE), limits, **options)


def sampled(source, **rule):
    return sample_video(Media(VIDEO, source), CONFIG.vision, FrameRule(**rule))


def write_image(path, width, height, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return path


def write_wav(path, samples, rate=16000):
    """`samples` is a count of noise samples, or an array [time, channels] from -1 to 1."""
    if isinstance(samples, int):
        samples = np.random.default_rng(samples).uniform(-0.5, 0.5, (samples, 1))
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def write_video(path, frames, rate=2, codec="ffv1", milliseconds=None, rotation=0, options=None):
    """Frames of 64 x 32 with a white bar that moves, so that no two neighbours are alike."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, width=64, height=32, options=options or {})
        stream.codec_context.pix_fmt = "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index in range(frames):
            picture = np.full((32, 64, 3), index % 128, np.uint8)
            picture[:8, index % 56 : index % 56 + 8] = 255
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts = milliseconds[index] if milliseconds else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
