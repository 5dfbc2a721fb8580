"""Checks and times our ops beside stock JAX, PyTorch and the memory floor, on a GPU."""

import argparse
import functools
import importlib
import importlib.metadata
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
from jax.stages import Compiled

import jax_halfops as ho
from benchmarks.cases import OPS, OTHER_OPS
from benchmarks.harness import record, timing
from benchmarks.harness.case import Case

PEERS = ("default", "jax", "others", "torch")


class Entry(NamedTuple):
    op: str
    suite: str
    case: Case


def all_cases() -> Iterator[Entry]:
    """Each op's module has `SUITES`, which maps a suite's name to a function that yields cases."""
    for op in (*OPS, *OTHER_OPS):
        for suite, cases in importlib.import_module(f"benchmarks.cases.{op}").SUITES.items():
            yield from (Entry(op, suite, case) for case in cases())


def time_torch(case: Case, sets: timing.InputSets) -> float:
    torch = importlib.import_module("torch")

    def call(*tensors: Any) -> None:
        case.torch(torch, *tensors)
        torch.cuda.synchronize()

    us = timing.time_blocking(call, [[torch.from_dlpack(x) for x in each] for each in sets]).us
    torch.cuda.empty_cache()
    return us


def _compiled(calls: dict[str, Any], inputs: Any) -> dict[str, Compiled]:
    return {name: jax.jit(call).lower(*inputs).compile() for name, call in calls.items()}


def prepare_peers(case: Case, peers: list[str]) -> dict[str, Compiled]:
    chosen = {k: x for k, x in case.peers.items() if (k if k == "jax" else "others") in peers}
    return _compiled(chosen, case.inputs(jax.random.key(0))) if chosen else {}


def prepare(case: Case, peers: list[str]) -> dict[str, Compiled] | AssertionError:
    """Compiles our calls, and checks their results."""
    inputs = case.inputs(jax.random.key(0))
    ours = {"native": "native"} | ({"default": None} if "default" in peers else {})
    calls = {name: functools.partial(case.ours, implementation=ours[name]) for name in ours}
    compiled = _compiled(calls, inputs)
    try:
        for name in ours:
            case.check(compiled[name](*inputs), *inputs)
    except AssertionError as error:
        return error.with_traceback(None)
    return compiled


def measure(
    case: Case, compiled: dict[str, Compiled], peers: list[str], copy_rate: float
) -> dict[str, Any]:
    sets = timing.input_sets(case.inputs)
    timings = {name: timing.time_jax(call, sets) for name, call in compiled.items()}
    us = {name: each.us for name, each in timings.items()}
    if "torch" in peers and case.torch:
        us["torch"] = time_torch(case, sets)
    return {
        "case": case.name,
        "floor_us": round(case.traffic_bytes / copy_rate, 2),
        "bar_us": case.bar_us,
        **({"varies": case.varies} if case.varies else {}),
        "us": {name: round(time, 2) for name, time in us.items()},
        "launches_us": [round(time, 2) for _, time in timings["native"].kernels],
        "scratch_bytes": compiled["native"].memory_analysis().temp_size_in_bytes,
    }


def summary(result: dict[str, Any]) -> str:
    us, bar = result["us"], result["bar_us"]
    parts = [f"{result['case']:<52} floor {result['floor_us']:.1f}"]
    if bar:
        parts.append(f"bar {bar:g}" + (" MISSED" if us["native"] > bar else ""))
    parts += [f"{name} {time:.1f}" for name, time in us.items()]
    return "  ".join([*parts, f"launches {result['launches_us']}"])


def conditions(copy_rate: float) -> dict[str, Any]:
    return {
        "torch": importlib.metadata.version("torch"),
        "copy_tb_per_s": round(copy_rate / 1e6, 3),
    }


def parse_arguments(suites: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions that select cases by name")
    parser.add_argument("--suites", nargs="+", choices=suites, default=["bars"])
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        help="what to time beside implementation='native' (default: all)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=12,
        help="cases compiled and checked at once, before any is timed; fewer need less GPU memory",
    )
    parser.add_argument("--list", action="store_true", help="print the cases and stop")
    parser.add_argument("--output", type=Path, default=Path("results.json"))
    parser.add_argument(
        "--update", action="store_true", help="keep the other cases that the output already holds"
    )
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        arguments.selects = re.compile("|".join(arguments.patterns)).search
    except re.error as error:
        parser.error(f"a pattern is not a regular expression: {error}")
    return arguments


def main() -> str | None:
    known = list(all_cases())
    arguments = parse_arguments(sorted({each.suite for each in known}))
    cases = [x for x in known if x.suite in arguments.suites and arguments.selects(x.case.name)]
    if not cases:
        return "no case matches; --list without a pattern shows them"
    if arguments.list:
        print(*(each.case.name for each in cases), sep="\n")
        return None
    if jax.default_backend() != "gpu":
        return "the benchmarks need an NVIDIA GPU; `python -m jax_halfops` times any device"

    machine, results = record.environment(), {}
    if arguments.update and arguments.output.exists():
        earlier = json.loads(arguments.output.read_bytes())
        if (device := earlier["environment"]["device"]) != machine["device"]:
            return f"{arguments.output} holds times from another GPU ({device}); leave out --update"
        results = {(each["suite"], each["case"]): each for each in earlier["results"]}
    cases.sort(key=lambda each: each.case.is_accelerated)
    prepared = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        stock = list(pool.map(lambda each: prepare_peers(each.case, arguments.peers), cases))
        for is_accelerated, alike in itertools.groupby(cases, lambda x: x.case.is_accelerated):
            ho.accelerate(is_accelerated)
            prepared += pool.map(lambda each: prepare(each.case, arguments.peers), alike)
    copy_rate = timing.copy_rate()
    machine |= conditions(copy_rate)
    print(machine, "times in microseconds", sep="\n")
    wrong = []
    for (op, suite, case), compiled, peers in zip(cases, prepared, stock, strict=True):
        if isinstance(compiled, AssertionError):
            wrong.append(case.name)
            print(f"{case.name}: WRONG RESULT {compiled}", flush=True)
            continue
        result = measure(case, compiled | peers, arguments.peers, copy_rate)
        print(summary(result), flush=True)
        results[suite, case.name] = {"op": op, "suite": suite, **result}
        record.save(arguments.output, results.values(), **machine)
    return f"wrong results: {', '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
