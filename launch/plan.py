"""Size a training job before renting anything: takes train's flags, or rl's, and --hardware."""

import dataclasses
from collections.abc import Sequence

import jax

from launch.command import parse_job, run
from omni_jax.api.outputs import refuse_input
from omni_jax.api.plan import PlanSettings, RlPlanSettings, plan_job
from omni_jax.api.results import write_lines


def main(arguments: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # leave any accelerator here to its jobs
    settings = parse_job(PlanSettings, RlPlanSettings, __doc__, arguments)
    file = settings.output and (
        settings.output if settings.output.endswith(".json") else f"{settings.output}/plan.json"
    )
    if file:
        refuse_input(settings, file)  # before minutes of compiling
    result = plan_job(settings)
    print(result)
    if file:
        write_lines(settings, file, lambda: [dataclasses.asdict(result)])


if __name__ == "__main__":
    run(main)
