"""Times each routing rule of batched_dot on random products whose path it decides."""

import collections
import functools
import itertools
import sys
from typing import Any, NamedTuple
from unittest import mock

import jax

from benchmarks.cases.dot import DTYPES, product_case
from benchmarks.cases.dot_shapes import Shape, shapes, vocabularies
from benchmarks.harness import batches, record, sweep, timing
from benchmarks.report import rules_table
from jax_halfops._dot import paths
from jax_halfops._dot.layout import Spec, flatten
from jax_halfops._dot.problem import Problem

_DRAWS = 6000  # Enough for a few points of the rarest rule.


class _Point(NamedTuple):
    rule: paths.Rule
    shape: Shape
    paths: list[str]  # With the rule, and without.

    @property
    def key(self) -> str:
        return record.key(self.shape.name, self.rule.name)


def _problem(shape: Shape) -> Problem:
    """What the rules see, once a shared operand's batch is folded."""
    spec, seen = Spec(DTYPES[shape.dtype], *(letter == "T" for letter in shape.transposes)), []

    def look(a: jax.Array, b: jax.Array) -> None:
        flat = flatten(a, b, spec=spec)
        seen.append(Problem.of(*flat.operands, spec=flat.spec))

    jax.eval_shape(look, *(jax.ShapeDtypeStruct(x, spec.dtype) for x in shape.operands))
    return seen[0]


def _without(rule: paths.Rule | None) -> Any:
    return mock.patch.object(paths, "RULES", [x for x in paths.RULES if x != rule])


def _decided(seed: int, most: int) -> list[_Point]:
    points = collections.defaultdict(list)
    drawn = itertools.islice(shapes(seed), _DRAWS), itertools.islice(vocabularies(seed), 4 * most)
    for shape in itertools.chain(*drawn):
        choose = functools.partial(paths.choose_path, _problem(shape), allow_xla=True)
        for rule in (x for x in paths.RULES if len(points[x]) < most):
            with _without(rule):
                other = choose()
            if other != choose():
                points[rule].append(_Point(rule, shape, [choose(), other]))
    return [point for rule in paths.RULES for point in points[rule]]


def _lowered(point: _Point) -> list[jax.stages.Lowered]:
    """The call with the rule and without it, and the maker of its inputs."""
    case, results = product_case(point.shape), []
    operands = [jax.ShapeDtypeStruct(x, DTYPES[point.shape.dtype]) for x in point.shape.operands]
    for left_out in (None, point.rule):
        with _without(left_out):
            results.append(jax.jit(functools.partial(case.ours)).lower(*operands))
    return [*results, case.inputs.lower(jax.random.key(0))]


def main(argv: list[str] | None = None) -> str | None:
    arguments, log = sweep.start(sweep.parser("dot_rules", __doc__, 8, "for each rule"), argv)
    drawn = _decided(arguments.seed, arguments.points)
    log.plan(x.key for x in drawn)
    # Leaving a rule out reaches all threads, so only the compiling is shared among them.
    points = [(x, _lowered(x)) for x in drawn if log.needs(x.key)]
    for (point, _), compiled in batches.prepared(
        lambda x: [each.compile() for each in x[1]], points, 16
    ):
        *calls, inputs = compiled.result()
        sets = timing.input_sets(inputs)
        us = [round(timing.time_jax(call, sets).us, 2) for call in calls]
        result = {"rule": point.rule.name, "to": point.rule.path}
        result |= {"case": point.shape.name, "paths": point.paths, "us": us}
        log.add(result, ["dot"], seed=arguments.seed)
        print(*result.values(), flush=True)
    print(rules_table(log.results))
    return None


if __name__ == "__main__":
    sys.exit(main())
