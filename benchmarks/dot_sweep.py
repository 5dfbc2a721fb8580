"""Checks and times batched_dot on random shapes, beside jnp.matmul and itself in float32."""

import functools
import itertools
import re
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.cases.dot import product_case
from benchmarks.cases.dot_shapes import Shape, shapes
from benchmarks.harness import batches, record, sweep, timing
from benchmarks.harness.case import Case
from benchmarks.report import is_slower


class _Point(NamedTuple):
    case: Case
    paths: dict[str, str]
    calls: dict[str, Callable[..., Any]]
    widen: Callable[..., Any]


def _prepare(shape: Shape, with_xla: bool) -> _Point:
    case = product_case(shape)
    inputs = case.inputs(jax.random.key(0))
    widen = jax.jit(lambda *arrays: [x.astype(jnp.float32) for x in arrays])
    native, default = (
        jax.jit(functools.partial(case.ours, implementation=x)) for x in ("native", None)
    )
    lowered = {"native": native.lower(*inputs), "default": default.lower(*inputs)}
    paths = {
        name: re.findall(r"batched_dot_path_(\w+)", each.as_text(debug_info=True))[0]
        for name, each in lowered.items()
    }
    if with_xla:
        lowered["jax"] = jax.jit(case.peers["jax"]).lower(*inputs)
    elif paths["default"] == "xla":
        del lowered["default"]
    lowered["twin"] = native.lower(*widen(*inputs))
    calls = {name: each.compile() for name, each in lowered.items()}
    for name in calls.keys() & paths.keys():
        try:
            case.check(calls[name](*inputs), *inputs)
        except AssertionError as error:
            error.add_note(f"{shape.name}: wrong result from {name}, by the {paths[name]} path")
            raise
    return _Point(case, paths, dict(calls), widen)


def _measure(point: _Point) -> dict[str, Any]:
    halves = timing.input_sets(point.case.inputs)
    singles = jax.block_until_ready([point.widen(*each) for each in halves])
    us = {
        name: round(timing.time_jax(call, singles if name == "twin" else halves).us, 2)
        for name, call in point.calls.items()
    }
    return {"case": point.case.name, "paths": point.paths, "us": us}


def _comparison(results: list[dict[str, Any]], ours: str, other: str) -> str:
    pairs = [(x["us"][ours], x["us"][other]) for x in results if {ours, other} <= x["us"].keys()]
    if not pairs:
        return f"{ours} against {other}: not measured"
    speeds = [theirs / us for us, theirs in pairs]
    slower = sum(itertools.starmap(is_slower, pairs))
    return (
        f"{ours} against {other}: {statistics.geometric_mean(speeds):.2f} times the speed "
        f"({min(speeds):.2f} to {max(speeds):.2f}); slower on {slower} of {len(pairs)}"
    )


def main(argv: list[str] | None = None) -> str | None:
    parser = sweep.parser("dot_sweep", __doc__, 48, "in all")
    parser.add_argument("--no-xla", action="store_true", help="skip XLA, which compiles slowly")
    arguments, log = sweep.start(parser, argv)
    drawn = list(itertools.islice(shapes(arguments.seed), arguments.points))
    log.plan(x.name for x in drawn)
    print(record.environment(), "times in microseconds")
    prepare = functools.partial(_prepare, with_xla=not arguments.no_xla)
    for _, point in batches.prepared(prepare, [x for x in drawn if log.needs(x.name)], 16):
        result = _measure(point.result())
        log.add(result, ["dot"], seed=arguments.seed)
        print(f"{result['case']:<52}", *result["paths"].values(), result["us"], flush=True)
    results = log.results
    to_xla = sum(x["paths"]["default"] == "xla" for x in results)
    print(f"implementation=None gives {to_xla} of {len(results)} points to XLA")
    for pair in itertools.product(["default", "native"], ["jax", "twin"]):
        print(_comparison(results, *pair))
    return None


if __name__ == "__main__":
    sys.exit(main())
