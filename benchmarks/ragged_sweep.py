"""Checks and times ragged products of random shapes and dtypes beside `lax.ragged_dot`.

It looks for cliffs: shapes on which `ho.ragged_dot`, or `lax.ragged_dot` after `accelerate`, loses.
"""

import functools
import itertools
import math
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Compiled, Lowered

import jax_halfops as ho
from benchmarks.harness import record, sweep, timing
from benchmarks.report import ragged_sweep_table
from jax_halfops._cli.wall_time import microseconds


class Types(NamedTuple):
    lhs: str
    rhs: str
    result: str
    precision: str | None = None


TYPES = {
    **{x: Types(x, x, x) for x in ("bfloat16", "float16", "float32", "float64")},
    "float32 highest": Types("float32", "float32", "float32", "highest"),
    "bfloat16 to float32": Types("bfloat16", "bfloat16", "float32"),
    "float16 to float32": Types("float16", "float16", "float32"),
    "bfloat16 by float32": Types("bfloat16", "float32", "float32"),
    "float32 by bfloat16": Types("float32", "bfloat16", "float32"),
    "bfloat16 by int8": Types("bfloat16", "int8", "bfloat16"),
    "bfloat16 by fp8": Types("bfloat16", "float8_e4m3fn", "bfloat16"),
    "int8 to int32": Types("int8", "int8", "int32"),
}
# Complex numbers are left out: XLA's GPU compiler can crash on `lax.ragged_dot` of them.
_DRAWN_TYPES = [*TYPES, *["bfloat16"] * 5, "float32"]
# Which of the result and its two gradients a pass keeps.
PASSES = {"fwd": [0], "dlhs": [1], "drhs": [2], "all": [0, 1, 2]}
# How a program makes the call: on matrices that it transposes, or casts from float32, or in a vmap.
_DRAWN_FORMS = ["", "", "", "transposed", "cast", "vmap"]
_MEMBERS = 2  # Of a vmap.
_MOST_ELEMENTS, _MOST_STOCK_ELEMENTS, _MOST_STOCK_FLOP = 2**26, 2**29, 4e11


class Point(NamedTuple):
    keeps: str
    types: str
    m: int
    k: int
    n: int
    groups: int
    form: str = ""

    @property
    def name(self) -> str:
        sizes = f"{self.m}x{self.k}x{self.n} g={self.groups}"
        return f"{self.keeps} {self.types} {sizes} {self.form}".strip()

    @property
    def operands(self) -> list[jax.ShapeDtypeStruct]:
        """The rows, the matrices, a cotangent and the sizes."""
        (m, k, n, groups), (lhs, rhs, result, _) = self[2:6], TYPES[self.types]
        matrices = (groups, n, k) if self.form == "transposed" else (groups, k, n)
        batch = [_MEMBERS] * (self.form == "vmap")
        shapes = ((*batch, *x) for x in [(m, k), matrices, (m, n), (groups,)])
        dtypes = lhs, "float32" if self.form == "cast" else rhs, result, "int32"
        return list(map(jax.ShapeDtypeStruct, shapes, dtypes))

    def lowered(self, dot: Callable[..., jax.Array]) -> Lowered:
        types = TYPES[self.types]

        def member(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
            rhs = (rhs.mT if self.form == "transposed" else rhs).astype(types.rhs)
            return dot(lhs, rhs, sizes, types.precision, jnp.dtype(types.result))

        def run(lhs: jax.Array, rhs: jax.Array, cotangent: jax.Array, sizes: jax.Array) -> Any:
            def product(*x: jax.Array) -> jax.Array:
                return (jax.vmap(member) if self.form == "vmap" else member)(*x, sizes)

            if self.keeps == "fwd":
                return [product(lhs, rhs)]
            y, pullback = jax.vjp(product, lhs, rhs)
            return [(y, *pullback(cotangent))[i] for i in PASSES[self.keeps]]

        with jax.enable_x64(self.types == "float64"):
            return jax.jit(run).lower(*self.operands)


# Long sums, narrow sides, many small groups, a real layer's product, and libraries' forms of one.
NAMED = [
    Point("fwd", "bfloat16", 8, 65536, 64, 2),
    Point("fwd", "bfloat16", 4194304, 4, 4, 2),
    Point("all", "bfloat16", 262144, 128, 128, 2),
    Point("all", "float32", 1024, 128, 128, 256),
    Point("all", "float32", 4096, 512, 512, 64),
    Point("all", "float16 to float32", 4096, 512, 512, 16),
    Point("all", "bfloat16 by float32", 4096, 512, 512, 16),
    Point("fwd", "bfloat16", 32768, 2048, 1024, 64),
    Point("fwd", "float32", 32768, 2048, 1024, 64),
    Point("fwd", "bfloat16 by int8", 8, 2048, 768, 64),
    Point("fwd", "bfloat16 by int8", 4096, 2048, 768, 32),
    Point("fwd", "bfloat16", 8, 2048, 768, 32, "transposed"),
    Point("all", "bfloat16", 2048, 1024, 512, 16, "vmap"),
    Point("dlhs", "float32", 1000, 5001, 8, 3, "vmap"),
    Point("dlhs", "float32", 798, 7608, 16, 10, "vmap"),
    Point("dlhs", "bfloat16 by float32", 23323, 1091, 16, 1),
    Point("drhs", "bfloat16", 11, 624, 1188, 51),
    Point("fwd", "bfloat16 by int8", 8, 65536, 64, 2),
    Point("drhs", "bfloat16", 128, 256, 1024, 64, "cast"),
    Point("fwd", "bfloat16 by int8", 131072, 32, 16, 2),
]


def random_points(seed: int) -> Iterator[Point]:
    """A third are adapters, with one side of 8 to 64. A quarter of the other sides are odd."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def side(low: int) -> int:
        size = between(low, 8192)
        return size if rng.random() < 0.25 else size + -size % 8

    least = 1
    while True:
        types, is_adapter = rng.choice(_DRAWN_TYPES), rng.random() < 1 / 3
        k, n = (
            rng.sample([side(512), rng.choice([8, 16, 32, 64])], 2)
            if is_adapter
            else (side(4), side(4))
        )
        m, groups = max(between(1, 2**21), between(1, 2**21)), between(1, 256)
        is_narrow = jnp.dtype(TYPES[types].rhs).itemsize == 1
        keeps = "fwd" if is_narrow else rng.choice(list(PASSES)[:3])
        if is_narrow and types != "int8 to int32":  # Or the switch would seldom take them.
            k, n = k + -k % 16, n + -n % 16
        form = rng.choice([x for x in _DRAWN_FORMS if x != "cast" or types == "bfloat16"])
        members = _MEMBERS if form == "vmap" else 1
        if (
            least <= members * (m * (k + n) + groups * k * n) <= _MOST_ELEMENTS
            and members * groups * m * (k + n) <= _MOST_STOCK_ELEMENTS
            and 2 * members * groups * m * k * n <= _MOST_STOCK_FLOP
        ):
            yield Point(keeps, types, m, k, n, groups, form)
            least = between(2**14, 2**25)  # Or most would be too small to show anything.


@functools.cache
def _numbers(dtype: np.dtype) -> np.ndarray:
    return (3 * np.random.default_rng(0).standard_normal(1_000_003, np.float32)).astype(dtype)


def inputs(point: Point) -> list[jax.Array]:
    rng = np.random.default_rng(point[2:6])
    shares = rng.dirichlet(np.full(point.groups, rng.choice([0.3, 4])))
    arrays = [np.resize(_numbers(x.dtype), x.shape) for x in point.operands[:3]]
    sizes = rng.multinomial(point.m, shares, point.operands[3].shape[:-1])
    return jax.device_put([*arrays, sizes.astype(np.int32)])


def agree(ours: Any, theirs: Any) -> bool:
    """On about 2^16 elements of each result, evenly spread."""
    for pair in zip(ours, theirs, strict=True):
        x, y = (np.asarray(z).ravel()[:: z.size >> 16 | 1].astype(np.complex128) for z in pair)
        if not np.linalg.norm(x - y) <= 2**-6 * np.linalg.norm(y):
            return False
    return True


def _checked_inputs(point: Point, calls: dict[str, Compiled]) -> list[jax.Array] | None:
    """None if one of our results is wrong."""
    with jax.enable_x64(point.types == "float64"):
        given = inputs(point)
        theirs = calls["jax"](*given)
        ours = (call(*given) for name, call in calls.items() if name != "jax")
        return given if all(agree(x, theirs) for x in ours) else None


def _measure(point: Point, calls: dict[str, Compiled], given: list[jax.Array]) -> record.Result:
    with jax.enable_x64(point.types == "float64"):
        sets = timing.input_sets(lambda _: jax.device_put(given, may_alias=False))
        return {
            "case": point.name,
            "types": point.types,
            "is_named": point in NAMED,
            "us": {name: round(timing.time_jax(x, sets).us, 2) for name, x in calls.items()},
            "wall_us": {x: round(microseconds(calls[x], given), 1) for x in ("ours", "jax")},
            "scratch_bytes": calls["ours"].memory_analysis().temp_size_in_bytes,
        }


def main(argv: list[str] | None = None) -> str | None:
    parser = sweep.parser("ragged_sweep", __doc__, 100, "besides the named ones")
    arguments, log = sweep.start(parser, argv)
    drawn = [*NAMED, *itertools.islice(random_points(arguments.seed), arguments.points)]
    log.plan(x.name for x in drawn)
    points = [x for x in drawn if log.needs(x.name)]
    with ThreadPoolExecutor(16) as pool:
        stock = [x.lowered(lax.ragged_dot) for x in points]
        texts = [x.as_text() for x in stock]
        compiling = [
            {"ours": pool.submit(x.lowered(ho.ragged_dot).compile), "jax": pool.submit(y.compile)}
            for x, y in zip(points, stock, strict=True)
        ]
        ho.accelerate()
        for point, text, calls in zip(points, texts, compiling, strict=True):
            if (switched := point.lowered(lax.ragged_dot)).as_text() != text:
                calls["switch"] = pool.submit(switched.compile)
    compiled = [{name: x.result() for name, x in calls.items()} for calls in compiling]
    with ThreadPoolExecutor(4) as pool:
        checked = list(pool.map(_checked_inputs, points, compiled))
    print(record.environment(), "times in microseconds")
    wrong = []
    for point, calls, given in zip(points, compiled, checked, strict=True):
        if given is None:
            wrong.append(point.name)
            continue
        log.add(result := _measure(point, calls, given), ["ragged"], seed=arguments.seed)
        print(f"{point.name:<56}", result["us"], "wall", result["wall_us"], flush=True)
    print(ragged_sweep_table(log.results))
    return f"wrong results: {', '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
