"""Quantized matrices on whole numbers, over thousands of shapes, formats and blocks."""

import numpy as np
import pytest
from dot.oracle import BF16
from moe import whole_numbers as layers
from quantized import oracle
from quantized.whole_numbers import Layer, Product, random_layer, random_product

from jax_halfops._ragged.native import Kernel
from stress import EXACT_PARTS, cases

PRODUCTS, LAYERS, DRAWS_OF_EACH = 1800, 200, 2


@pytest.mark.parametrize("part", range(EXACT_PARTS))
def test_every_term_counts(part, pytestconfig):
    rng = np.random.default_rng([pytestconfig.option.seed, part])
    for i in range((PRODUCTS + LAYERS) // EXACT_PARTS):
        if i % (PRODUCTS // LAYERS + 1):
            case = cases.quantized(random_product(rng))
        else:
            case = cases.quantized(random_layer(rng), cases.pick(rng, Kernel.PIPELINED, *Kernel))
        case.compare(rng, DRAWS_OF_EACH)


@pytest.mark.parametrize("side", [1, 2], ids=["before", "after"])
def test_unmapped_memory_beside_each_array_is_never_touched(harness, side):
    """Every side ends inside a tile, and inside a block if it can."""
    rng = np.random.default_rng(0)
    with harness.using(bare=1, unmapped=side):
        for storage in oracle.COMMON:
            for rows in (1, 700):
                cases.quantized(Product(storage, rows, 136, 160, 3)).compare(rng, 3)
            plain = layers.Layer(150, 160, 96, 3, 2, BF16, "pair", True)
            for kernel in (Kernel.PIPELINED, Kernel.SM90):
                cases.quantized(Layer(plain, storage, storage), kernel).compare(rng, 3)
