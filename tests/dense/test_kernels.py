"""dense's single BLAS call, which only large layers take, forced on small ones."""

import functools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, integers, normal, product, wide
from gelu import oracle as gelu_oracle

import jax_halfops as ho
from dense.oracle import assert_close, assert_matches, fused
from jax_halfops._core import extension
from jax_halfops._dot import native

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(
        native.BIAS_TARGET not in extension.TARGETS, reason="this BLAS has no epilogues"
    ),
]


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("batches", [(1, 1), (3, 3), (1, 3)])
def test_it_is_the_gelu_of_the_biased_product(batches, dtype):
    x, w, bias = (
        normal(shape, dtype) for shape in [(batches[0], 24, 40), (batches[1], 40, 56), (1, 1, 56)]
    )
    assert_close(fused(x, w, bias), gelu_oracle.value(product(x, w, bias)))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_on_every_input_it_beats_the_worst_error_of_stock_gelu(dtype):
    inputs = np.arange(2**16, dtype=np.uint16).view(dtype)
    zeros = functools.partial(np.zeros, dtype=dtype)
    ours = wide(fused(zeros((1, 8, 8)), zeros((1, 8, inputs.size)), inputs[None, None])[0, -1])
    exact = gelu_oracle.value(inputs)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(ours[~finite], exact[~finite])
    errors = [abs(y[finite] - exact[finite]) for y in (ours, wide(jax.nn.gelu(inputs)))]
    assert errors[0].max() <= np.nanmax(errors[1])


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("batches", [(2, 2), (1, 2)])
def test_an_infinity_anywhere_makes_no_nan_of_its_own(batches, dtype):
    shapes = [(batches[0], 24, 40), (batches[1], 40, 56), (1, 1, 56)]
    for which, shape in enumerate(shapes):
        for place in (0, np.prod(shape) // 2 + 1, -1):
            operands = [integers(each, dtype) for each in shapes]
            operands[which].flat[place] = -np.inf
            assert_matches(fused(*operands), *operands)


@pytest.mark.parametrize(("left", "right"), [(127, 0), (0, 127), (64, 63), (100, 100)])
def test_the_largest_bfloat16_products_keep_their_value(left, right):
    x, w, bias = (integers(shape, BF16) for shape in [(1, 16, 8), (1, 8, 24), (1, 1, 24)])
    x[..., 3] = w[:, 3] = 0
    x[0, 5, 3], w[0, 3, 7:9] = 1.5 * 2.0**left, [2.0**right, -(2.0**right)]
    assert_matches(fused(x, w, bias), x, w, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [256, 1088])
def test_a_large_layer_is_right_with_and_without_an_infinity(k):
    x, w, bias = integers((8192, k)), integers((k, 4096)), integers((4096,))
    dense = jax.jit(functools.partial(ho.dense, activation="gelu"))
    some = np.r_[0:8192:331, 8191]
    for corner in (1, -np.inf):
        x[-1, -1] = corner
        assert_matches(np.asarray(dense(x, w, bias))[some], x[some], w, bias)


def test_the_handler_names_dense_when_it_refuses():
    x = np.ones((1, 8, 8), F16)
    with pytest.raises(jax.errors.JaxRuntimeError, match="dense: the bias must be one row"):
        jax.block_until_ready(fused(x, x, x))
