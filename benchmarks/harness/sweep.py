"""The command line of a sweep, which draws its points from a seed and times them on a GPU."""

import argparse

import jax

from benchmarks.harness import record


def parser(name: str, description: str | None, points: int, about: str) -> argparse.ArgumentParser:
    """`about` says which points the option counts."""
    made = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    made.add_argument("--seed", type=int, default=0)
    made.add_argument("--points", type=int, default=points, help=about)
    record.add_arguments(made)
    return made


def start(
    parser: argparse.ArgumentParser, argv: list[str] | None
) -> tuple[argparse.Namespace, record.Log]:
    arguments = parser.parse_args(argv)
    if arguments.points < 1:
        parser.error("--points must be at least 1")
    if jax.default_backend() != "gpu":
        raise SystemExit("the sweep needs an NVIDIA GPU")
    return arguments, record.Log(arguments.output, arguments.resume)
