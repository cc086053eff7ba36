"""Write the log-probability of every token of every chat."""

from collections.abc import Sequence

from launch.command import parse, run
from omni_jax.api.results import write_results
from omni_jax.api.score import ScoreSettings, score


def main(arguments: Sequence[str]) -> None:
    settings = parse(ScoreSettings, __doc__, arguments)
    write_results(score(settings), settings.output, data=settings.data)


if __name__ == "__main__":
    run(main)
