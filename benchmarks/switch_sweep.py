"""Checks and times JAX's own selections and sorts on random shapes, with our kernels and without.

Ours are timed also where `accelerate` would leave a call to JAX, which shows what that gives up.
"""

import contextlib
import functools
import math
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Compiled, Lowered

import jax_halfops as ho
from benchmarks.harness import record, sweep, timing
from benchmarks.report import switch_table
from jax_halfops._top_k import stock

SELECTIONS = {"top_k": lax.top_k, "approx_max_k": lax.approx_max_k}
SORTS = {
    "sort": lambda x, y: [jnp.sort(x)],
    "argsort": lambda x, y: [jnp.argsort(x)],
    "sort_key_val": lax.sort_key_val,
    "sort_payloads": lambda x, y: lax.sort((x, y, -y)),
}
FLOATS = ("bfloat16", "float16", "float32")
DTYPES = (*FLOATS, "int32", "uint32", "int8", "float8_e4m3fn")
_MOST_ELEMENTS = 2**24


class Point(NamedTuple):
    call: str
    dtype: str
    rows: int
    n: int
    k: int

    @property
    def name(self) -> str:
        k = f" k={self.k}" if self.call in SELECTIONS else ""
        return f"{self.call} {self.dtype} {self.rows}x{self.n}{k}"

    def function(self) -> Callable[..., Any]:
        if self.call in SORTS:
            return SORTS[self.call]
        return lambda x, y: SELECTIONS[self.call](x, self.k)

    def lowered(self) -> Lowered:
        operands = (jax.ShapeDtypeStruct((self.rows, self.n), x) for x in (self.dtype, "float32"))
        return jax.jit(self.function()).lower(*operands)


def _points(seed: int, count: int) -> list[Point]:
    rng, calls = random.Random(seed), [*SELECTIONS, *SORTS]

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def point(i: int) -> Point:
        size = max(between(2**10, _MOST_ELEMENTS), between(2**10, _MOST_ELEMENTS))
        n = size if rng.random() < 0.1 else between(2, size)
        call, dtype = calls[i % len(calls)], DTYPES[i % len(DTYPES)]
        if call == "approx_max_k" and dtype not in FLOATS:
            call = "top_k"
        if call in SORTS and dtype.startswith("float8"):
            dtype = "int16"
        return Point(call, dtype, size // n, n, between(1, n))

    return list(map(point, range(count)))


@functools.cache
def _numbers(dtype: str) -> np.ndarray:
    rng = np.random.default_rng(0)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(2**32, size=_MOST_ELEMENTS).astype(dtype)
    return rng.standard_normal(_MOST_ELEMENTS, np.float32).astype(dtype)


def _measure(point: Point, calls: dict[str, Compiled]) -> dict[str, float] | None:
    """The times, or None if our result is wrong."""
    size = point.rows * point.n
    keys, payload = (_numbers(x)[:size].reshape(-1, point.n) for x in (point.dtype, "float32"))
    inputs = jax.device_put([keys, payload[::-1]])
    ours, theirs = (calls[name](*inputs) for name in ("ours", "jax"))
    # JAX's selections do not always give ties to the lower index.
    if not all(map(np.array_equal, ours[:1] if point.call in SELECTIONS else ours, theirs)):
        return None
    sets = timing.input_sets(lambda _: jax.device_put(inputs, may_alias=False))
    return {name: round(timing.time_jax(call, sets).us, 2) for name, call in calls.items()}


def main(argv: list[str] | None = None) -> str | None:
    arguments, log = sweep.start(sweep.parser("switch_sweep", __doc__, 126, "in all"), argv)
    drawn = _points(arguments.seed, arguments.points)
    log.plan(x.name for x in drawn)
    points = [x for x in drawn if log.needs(x.name)]
    with ThreadPoolExecutor(16) as pool, contextlib.ExitStack() as patches:
        theirs = pool.map(Lowered.compile, map(Point.lowered, points))
        ho.accelerate()
        taken = ["jax_halfops" in point.lowered().as_text() for point in points]
        for rule in ("_selection_is_faster", "_sort_is_faster"):
            patches.enter_context(mock.patch.object(stock, rule, return_value=True))
        jax.clear_caches()
        ours = pool.map(Lowered.compile, map(Point.lowered, points))
    print(record.environment(), "times in microseconds")
    wrong = []
    for point, is_taken, *compiled in zip(points, taken, ours, theirs, strict=True):
        us = _measure(point, dict(zip(("ours", "jax"), compiled, strict=True)))
        if us is None:
            wrong.append(point.name)
            continue
        log.add({"case": point.name, "taken": is_taken, "us": us}, ["top_k"], seed=arguments.seed)
        print(f"{point.name:<48}", "taken" if is_taken else "left ", us, flush=True)
    print(switch_table(log.results))
    return f"wrong results: {', '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
