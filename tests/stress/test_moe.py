"""The expert layer on whole numbers, over many shapes, arrangements and routings."""

import numpy as np
import pytest
from dot.oracle import BF16
from moe import oracle
from moe.whole_numbers import Layer, random_layer

from jax_halfops._ragged.native import Kernel
from stress import EXACT_PARTS, cases

SHAPES, ROUTINGS_OF_EACH = 200, 10


@pytest.mark.parametrize("part", range(EXACT_PARTS))
def test_every_term_counts(part, pytestconfig):
    rng = np.random.default_rng([pytestconfig.option.seed, part])
    for _ in range(SHAPES // EXACT_PARTS):
        layer = random_layer(rng, 1500, 400, alignment=cases.pick(rng, 1, 8, 8, 8, 8, 8))
        kernel = cases.pick(rng, Kernel.SM90, Kernel.SM90, *Kernel)
        cases.moe(layer, kernel).compare(rng, ROUTINGS_OF_EACH)


@pytest.mark.parametrize("side", [1, 2], ids=["before", "after"])
def test_unmapped_memory_beside_each_array_is_never_touched(harness, side):
    rng = np.random.default_rng(0)
    shapes = [(1, 8, 8, 1, 1), (63, 56, 136, 2, 1), (70, 264, 72, 5, 3), (300, 72, 264, 9, 2)]
    with harness.using(bare=1, unmapped=side):
        for shape, arrangement in zip(shapes, oracle.ARRANGEMENTS, strict=True):
            for kernel in (Kernel.PIPELINED, Kernel.SM90):  # The first shape has few tokens.
                cases.moe(Layer(*shape, BF16, arrangement, side == 1), kernel).compare(rng, 3)
