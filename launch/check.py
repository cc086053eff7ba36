"""Show what training would see of a dataset, and find its bad rows: takes train's flags, or rl's."""

import logging
from collections.abc import Sequence

import jax

from launch.command import parse_job, run
from omni_jax.api import datasets
from omni_jax.api.check import CheckSettings, RlCheckSettings, check
from omni_jax.errors import UserError


def main(arguments: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # leave any accelerator here to its jobs
    datasets.log.setLevel(logging.ERROR)  # the report lists the bad rows
    settings = parse_job(CheckSettings, RlCheckSettings, __doc__, arguments)
    found = check(settings)
    print(found, flush=True)
    if count := len(found.bad_rows):
        raise UserError(f"{count:,} bad row{'s' * (count > 1)}. The first: {found.bad_rows[0]}")


if __name__ == "__main__":
    run(main)
