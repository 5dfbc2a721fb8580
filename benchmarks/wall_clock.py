"""Times whole models and tiny calls by the wall clock, with and without us, on any device."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from benchmarks.cases import gpt_oss, models, programs, qwen
from benchmarks.harness import record, sources

_FEWEST_RUNS = 3
_GPU_MEMORY = threading.Lock()  # The GPU's memory may not hold two whole programs at once.


class Ready(NamedTuple):
    """Our version and then the stock ones, compiled."""

    calls: list[Callable[[], Any]]
    distance: float  # From our result to the farthest stock one.
    peak_bytes: list[int]  # Empty unless the program is whole.


def lower(program: programs.Program) -> tuple[tuple[Any, ...], list[Any]]:
    """The inputs and the versions. `accelerate` is global, so call this from one thread.

    A large program gets only the types of its inputs.
    """
    inputs = jax.eval_shape(program.inputs) if program.is_large else program.inputs()
    stock = program.stock_versions.values()
    if not program.is_whole:
        return inputs, [program.ours, *stock]
    ho.accelerate(program.is_accelerated)
    ours = jax.jit(program.ours).lower(*inputs)
    ho.accelerate(False)
    return inputs, [ours, *(jax.jit(each).lower(*inputs) for each in stock)]


def _compiled(versions: Sequence[Any]) -> list[Any]:
    """Programs may share a stock version, which is then compiled once."""
    texts = [x.as_text() for x in versions]
    distinct = dict(zip(texts, versions, strict=True))
    with ThreadPoolExecutor() as pool:
        done = dict(zip(distinct, pool.map(lambda x: x.compile(), distinct.values()), strict=True))
    return [done[text] for text in texts]


def peak_bytes(compiled: Any) -> int:
    """XLA holds a program's operands, results and scratch for as long as it runs."""
    x = compiled.memory_analysis()
    held = x.argument_size_in_bytes + x.output_size_in_bytes + x.temp_size_in_bytes
    return held - x.alias_size_in_bytes


@jax.jit
def _distance(ours: Any, stock: Any) -> jax.Array:
    a, b = (
        jnp.concatenate([x.astype(jnp.float32).ravel() for x in jax.tree.leaves(each)])
        for each in (ours, stock)
    )
    return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)


def _check(program: programs.Program, inputs: tuple[Any, ...], versions: list[Any]) -> Ready:
    settled = program.settled(*inputs)
    with _GPU_MEMORY if program.is_whole else contextlib.nullcontext():
        results = (jax.block_until_ready(program.compared(x(*settled))) for x in versions)
        ours = next(results)
        distance = float(np.max([_distance(ours, stock) for stock in results]))
    calls = [functools.partial(x, *inputs) for x in versions]
    return Ready(calls, distance, [peak_bytes(x) for x in versions if program.is_whole])


def warm_up(program: programs.Program, inputs: tuple[Any, ...], versions: list[Any]) -> Ready:
    return _check(program, inputs, _compiled(versions) if program.is_whole else versions)


def median_us(calls: list[Callable[[], Any]], seconds: float) -> list[float]:
    """The calls take turns, so that a drift in the machine's speed reaches them alike."""
    times, deadline = [[] for _ in calls], time.perf_counter() + seconds
    while len(times[0]) < _FEWEST_RUNS or time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            own.append(time.perf_counter() - start)
    return [1e6 * statistics.median(each) for each in times]


def _time(program: programs.Program, ready: Ready, seconds: float, log: record.Log) -> str | None:
    """Returns what went wrong, if anything did."""
    if not ready.distance <= program.tolerance:
        return f"{program.name}: results differ from stock JAX's by {ready.distance:.2g}"
    ours, *others = (round(x, 1) for x in median_us(ready.calls, seconds))
    stock = min(others)
    peaks = [ready.peak_bytes[i] for i in (0, 1 + others.index(stock)) if ready.peak_bytes]
    us = {"ours": ours, "jax": stock}
    result = {"case": program.name, "us": us, "bar_ratio": program.bar}
    if peaks:
        result["peak_bytes"] = dict(zip(us, peaks, strict=True))
    if len(others) > 1:
        result["stock_us"] = dict(zip(program.stock_versions, others, strict=True))
    log.add(result, program.sources)
    print(
        f"{program.name:<64} ours {ours:9.1f}  jax {stock:9.1f}  ratio {ours / stock:.3f}  "
        f"bar {program.bar:g}" + " MISSED" * (ours > program.bar * stock),
        *(f" {x / 1e9:.2f} GB" for x in peaks),
        result.get("stock_us", ""),
        flush=True,
    )
    return None


def _time_large(chosen: list[programs.Program], *timing: Any) -> Iterator[str | None]:
    """All are compiled first, while XLA's tuning has room. Then each has the memory in turn."""
    lowered = [lower(program)[1] for program in chosen]
    compiled = iter(_compiled([x for versions in lowered for x in versions]))
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    for program, count in zip(chosen, map(len, lowered), strict=True):
        versions = list(itertools.islice(compiled, count))
        if (needed := max(map(peak_bytes, versions))) > limit:
            yield f"{program.name}: it needs {needed / 1e9:.0f} GB, and JAX has {limit / 1e9:.0f}"
        else:
            yield _time(program, _check(program, program.inputs(), versions), *timing)


def _time_small(chosen: list[programs.Program], *timing: Any) -> Iterator[str | None]:
    lowered = list(map(lower, chosen))
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(lambda program, x: warm_up(program, *x), chosen, lowered))
    for program, ready in zip(chosen, prepared, strict=True):
        yield _time(program, ready, *timing)


def main(argv: list[str] | None = None) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wall_clock", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the cases whose names hold one")
    parser.add_argument("--seconds", type=float, default=0.3, help="spent on timing each case")
    parser.add_argument(
        "--ops",
        nargs="+",
        choices=sources.OPS,
        default=sources.OPS,
        help="time only the cases that run one",
    )
    record.add_arguments(parser, Path("wall_clock.json"))
    arguments = parser.parse_args(argv)
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX's default share would not hold gpt-oss.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.94")
    known = [*programs.decoding(gpt_oss.Model()), *programs.scanned_training(qwen.Model())]
    known += [*programs.training(models.Mixture(), models.Encoder())]
    known += [*programs.examples(), programs.layer(), *programs.tiny_calls()]
    chosen = [each for each in known if any(word in each.name for word in arguments.words or [""])]
    if not chosen:
        return "\n".join(["no case matches; the cases are:", *(each.name for each in known)])

    log = record.Log(arguments.output, arguments.resume)
    log.plan(each.name for each in (known if arguments.resume else chosen))
    chosen = [
        x
        for x in chosen
        if log.needs(x.name) and {*arguments.ops} & {*sources.with_used(x.sources)}
    ]
    if not chosen:
        return None

    print(record.environment(), "times in microseconds", sep="\n", flush=True)
    failures = [*_time_large([x for x in chosen if x.is_large], arguments.seconds, log)]
    failures += _time_small([x for x in chosen if not x.is_large], arguments.seconds, log)
    return "\n".join(filter(None, failures)) or None


if __name__ == "__main__":
    sys.exit(main())
