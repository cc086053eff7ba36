"""`omni-jax NAME ...` is `python -m launch.NAME ...`."""

import argparse
import importlib
import sys

COMMANDS = ("train", "score", "generate", "export", "plan", "check", "rl")


def main() -> None:
    parser = argparse.ArgumentParser(prog="omni-jax", description="Each command has its own --help.")
    parser.add_argument("command", choices=COMMANDS)
    module = importlib.import_module(f"launch.{parser.parse_args(sys.argv[1:2]).command}")
    module.run(module.main, sys.argv[2:])


if __name__ == "__main__":
    main()
