"""Seeded random shapes, dtypes, options and hard data, against the oracles."""

import jax
import numpy as np
import pytest

from stress import PARTS, cases

COMPARISONS = 20_000
ELEMENTS_PER_CASE = 500_000


@pytest.mark.native
@pytest.mark.parametrize("part", range(PARTS))
def test_random_calls_match_the_oracles(part, pytestconfig):
    rng = np.random.default_rng([pytestconfig.option.seed, part])
    compared = programs = 0
    while compared * PARTS < COMPARISONS:
        case = cases.at_random(rng)
        size = sum(x.size for x in jax.tree.leaves(case.draw(rng)))
        count = int(np.clip(ELEMENTS_PER_CASE // size, 4, 48))
        case.compare(rng, count)
        compared, programs = compared + count, programs + 1
    print(f"{compared} comparisons, from {programs} programs")
