"""Write a model as a checkpoint in the Hugging Face layout, or as a PEFT adapter."""

from collections.abc import Sequence

import jax

from launch.command import parse, run
from omni_jax.api.export import ExportSettings, export


def main(arguments: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # a training run may be holding the accelerators
    export(parse(ExportSettings, __doc__, arguments))


if __name__ == "__main__":
    run(main)
