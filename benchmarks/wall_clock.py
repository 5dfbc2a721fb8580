"""Times the examples and tiny calls by the wall clock, with and without us, on any device."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.cases import programs
from benchmarks.harness import record

_FEWEST_RUNS = 3


def warm_up(program: programs.Program) -> tuple[list[Callable[[], Any]], bool]:
    """Our version and the stock one, compiled, and whether their results agree."""
    inputs, versions = program.inputs(), (program.ours, program.stock)
    calls, settled = [functools.partial(x, *inputs) for x in versions], program.settled(*inputs)
    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(lambda call: np.array(call(*settled), np.float64), versions)
    return calls, bool(np.linalg.norm(ours - stock) <= program.tolerance * np.linalg.norm(stock))


def median_us(calls: list[Callable[[], Any]], seconds: float) -> list[float]:
    """The calls take turns, so that a drift in the machine's speed reaches them alike."""
    times, deadline = [[] for _ in calls], time.perf_counter() + seconds
    while len(times[0]) < _FEWEST_RUNS or time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            own.append(time.perf_counter() - start)
    return [1e6 * statistics.median(each) for each in times]


def main(argv: list[str] | None = None) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wall_clock", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the cases whose names hold one")
    parser.add_argument("--seconds", type=float, default=0.3, help="spent on timing each case")
    parser.add_argument("--output", type=Path, default=Path("wall_clock.json"))
    arguments = parser.parse_args(argv)
    known = [*programs.examples(), programs.layer(), *programs.tiny_calls()]
    chosen = [each for each in known if any(word in each.name for word in arguments.words or [""])]
    if not chosen:
        return "\n".join(["no case matches; the cases are:", *(each.name for each in known)])

    print(record.environment(), "times in microseconds", sep="\n", flush=True)
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(warm_up, chosen))
    results, wrong = [], []
    for program, (calls, agree) in zip(chosen, prepared, strict=True):
        if not agree:
            wrong.append(program.name)
            continue
        ours, stock = median_us(calls, arguments.seconds)
        print(
            f"{program.name:<48} ours {ours:9.1f}  jax {stock:9.1f}  ratio {ours / stock:.3f}  "
            f"bar {program.bar:g}" + " MISSED" * (ours > program.bar * stock),
            flush=True,
        )
        us = {"ours": round(ours, 1), "jax": round(stock, 1)}
        results.append({"case": program.name, "us": us, "bar_ratio": program.bar})
    record.save(arguments.output, results)
    return f"results differ from stock JAX's: {'; '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
