"""Reply to one prompt, streamed, or to a file of prompts."""

from collections.abc import Sequence

import jax

from launch.command import parse, run
from omni_jax.api.generate import GenerateSettings, Generator, write_replies


def main(arguments: Sequence[str]) -> None:
    settings = parse(GenerateSettings, __doc__, arguments)
    if settings.data or settings.output or settings.samples > 1:
        write_replies(settings)
        return
    chat = settings.chat()
    for piece in Generator(settings).stream(chat):
        if jax.process_index() == 0:
            print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    run(main)
