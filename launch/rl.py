"""Raise a reward with GRPO. With no --model and no --data, run the demo."""

from collections.abc import Sequence

from launch.command import parse, run
from omni_jax.api.demo import rl_demo
from omni_jax.api.rl import RlSettings, reinforce


def main(arguments: Sequence[str]) -> None:
    settings = parse(RlSettings, __doc__, arguments)
    if settings.model or settings.data:
        reinforce(settings)
    else:
        rl_demo(parse(RlSettings, __doc__, ["--config", "demo_rl", *arguments]))


if __name__ == "__main__":
    run(main)
