"""Write the log-probability of every token of every chat."""

from collections.abc import Sequence

from launch.command import parse, run
from omni_jax.api.score import ScoreSettings, write_scores


def main(arguments: Sequence[str]) -> None:
    write_scores(parse(ScoreSettings, __doc__, arguments))


if __name__ == "__main__":
    run(main)
