"""Reply to one prompt, streamed, or to a file of prompts."""

from collections.abc import Sequence

import jax

from launch.command import parse, run
from omni_jax.api.generate import GenerateSettings, Generator, generate_replies
from omni_jax.api.results import write_results


def main(arguments: Sequence[str]) -> None:
    settings = parse(GenerateSettings, __doc__, arguments)
    if settings.data or settings.output or settings.samples > 1:
        write_results(generate_replies(settings), settings.output, data=settings.data)
        return
    chat = settings.chat()
    for piece in Generator(settings).stream(chat):
        if jax.process_index() == 0:
            print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    run(main)
