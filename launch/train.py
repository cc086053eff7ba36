"""Fine-tune a model on chats. With no --model and no --data, run the demo."""

from collections.abc import Sequence

from launch.command import parse, run
from omni_jax.api.demo import train_demo
from omni_jax.api.train import TrainSettings, fine_tune


def main(arguments: Sequence[str]) -> None:
    settings = parse(TrainSettings, __doc__, arguments)
    if settings.model or settings.data:
        fine_tune(settings)
    else:
        train_demo(parse(TrainSettings, __doc__, ["--config", "demo", *arguments]))


if __name__ == "__main__":
    run(main)
