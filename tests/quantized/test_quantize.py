"""`quantize` against rounding by search in NumPy."""

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F32, wide

import jax_halfops as ho
from quantized import oracle
from quantized.oracle import Storage

LARGEST = {"int8": 127, "fp8": 448, "int4": 7}


@pytest.mark.parametrize(
    ("format", "group", "block"),
    [
        ("int8", None, (1, None)),
        ("int8", 64, (1, 64)),
        ("fp8", None, (128, 128)),
        ("fp8", 160, (128, None)),
        ("int4", None, (1, 128)),
        ("int4", np.int64(32), (1, 32)),
        ("int4", 512, (1, None)),
        ("mxfp4", None, (1, 32)),
    ],
)
def test_each_weight_gets_the_nearest_code(format, group, block):
    rng, storage = np.random.default_rng(0), Storage(format, block)
    w = (rng.normal(size=(2, 130, 160)) * 10 ** rng.uniform(-4, 4, (2, 130, 1))).astype(BF16)
    q = ho.quantize(w, format, group=group)
    assert (q.shape, q.format, q.zeros) == (w.shape, format, None)

    largest = oracle.block_reduce(np.maximum, storage, abs(wide(w)))
    if format == "mxfp4":
        exponents = np.floor(np.log2(largest)) - 2 + 127
        np.testing.assert_array_equal(q.scales, exponents.astype(np.uint8), strict=True)
    else:  # A GPU divides to within 2 ulp.
        exact = (largest / LARGEST[format]).astype(F32)
        np.testing.assert_allclose(q.scales, exact, rtol=2.0**-22, strict=True)
    ratios = wide(w) / storage.per_weight(oracle.factors(storage, q.scales), w.shape)
    least = np.full(w.shape, np.inf)
    for number in oracle.NUMBERS[format] - 8 * (format == "int4"):
        least = np.fmin(least, abs(ratios - number))
    errors = abs(oracle.unscaled(storage, q) - ratios)
    assert (errors <= least + 2.0**-20 * abs(ratios)).all()


def test_mxfp4_rounds_ties_to_even_and_saturates():
    w = np.resize(np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9]), (1, 32))
    for sign in (1, -1):
        rounded = ho.quantize(sign * w, "mxfp4").dequantize()
        assert (sign * rounded[0, :8]).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_a_block_of_zeros_stays_zero_and_one_that_is_not_finite_is_nan(format):
    w = np.zeros((5, 1, 32), F32)
    w[1, 0, 3], w[2, 0, 3], w[3], w[4] = np.nan, -np.inf, 1e-44, 3 * 2.0**126
    zeros, nan, infinite, tiny, huge = wide(ho.quantize(w, format).dequantize())
    assert not zeros.any()
    assert np.isnan([nan, infinite]).all()
    assert abs(tiny).max() < 2.0**-126
    np.testing.assert_allclose(huge, w[4], rtol=1e-6)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_it_runs_under_jit_and_vmap(format):
    w = np.random.default_rng(0).standard_normal((3, 8, 64), F32)
    mapped = jax.jit(jax.vmap(lambda w: ho.quantize(w, format)))(w)
    np.testing.assert_array_equal(mapped.dequantize(), ho.quantize(w, format).dequantize())
