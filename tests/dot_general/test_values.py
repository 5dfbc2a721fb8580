"""dot_general has the meaning of `lax.dot_general`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, assert_equal, integers, product
from jax import lax

import jax_halfops as ho
from dot_general import oracle

MATRICES = (((1,), (0,)), ((), ()))


@pytest.mark.parametrize("choice", [None, "xla", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.blas
def test_every_term_of_a_random_contraction_counts_in_both_passes(choice, shuffled):
    rng = np.random.default_rng(0)
    for dtype in (F16, BF16, F32) * 8:
        operands, numbers, subscripts = oracle.contraction(rng, dtype, shuffled=shuffled)
        call = functools.partial(ho.dot_general, dimension_numbers=numbers, implementation=choice)
        cotangent = integers(jax.eval_shape(call, *operands).shape, dtype, 2)

        def both_passes(lhs, rhs, cotangent, call=call):
            result, pull = jax.vjp(call, lhs, rhs)
            return result, *pull(cotangent)

        results = jax.jit(both_passes)(*operands, cotangent)
        wanted = oracle.both_passes(*operands, cotangent, subscripts)
        for ours, exact in zip(results, wanted, strict=True):
            assert ours.dtype == dtype
            assert_equal(ours, exact)


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        (BF16, BF16, "float32"),
        (F32, F32, BF16),
        (F32, F32, F16),
        (F16, F32, F32),
        ("int8", "int8", "int32"),
        ("complex64", "complex64", None),
    ],
)
def test_the_type_and_value_are_those_of_lax(lhs, rhs, preferred):
    operands = integers((5, 7), lhs), integers((7, 3), rhs)
    ours, theirs = (
        f(*operands, MATRICES, None, preferred) for f in (ho.dot_general, lax.dot_general)
    )
    assert jax.typeof(ours) == jax.typeof(theirs)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("preferred", [None, F32])
def test_weak_types_are_those_of_lax(preferred):
    weak, strong = jnp.full((2, 2), 1.0), jnp.ones((2, 2), F32)
    for operands in [(weak, weak), (weak, strong)]:
        ours, theirs = (
            f(*operands, MATRICES, None, preferred) for f in (ho.dot_general, lax.dot_general)
        )
        assert jax.typeof(ours) == jax.typeof(theirs)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 2), (2, 0, 3), (2, 3, 0)])
def test_an_empty_axis_gives_zeros(m, k, n):
    result = ho.dot_general(jnp.ones((2, m, k), F16), jnp.ones((k, n), F16), (([2], [0]), ([], [])))
    assert_equal(result, np.zeros((2, m, n)))


@pytest.mark.parametrize(
    "numbers", [[[[-1], [-2]], [[], []]], ((np.array([1]), range(1)), ((), np.int32([])))]
)
def test_axes_may_be_negative_and_in_any_sequence(numbers):
    a, b = integers((5, 7)), integers((7, 3))
    assert_equal(ho.dot_general(a, b, numbers), product(a, b))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimension_numbers": (1, 0)}, r"dot_general: dimension_numbers must be \(\(lhs_summed"),
        ({"dimension_numbers": ((1, 0), ((), ()))}, "each a list of axes"),
        ({"dimension_numbers": (([1.0], [0]), ([], []))}, "an axis .* must be an integer"),
        ({"dimension_numbers": (([-3], [0]), ([], []))}, "dot_general requires lhs dimension"),
        ({"dimension_numbers": (([0], [0]), ([], []))}, "dot_general requires contracting"),
        ({"precision": "best"}, "Precision argument must be"),
        ({"preferred_element_type": "bf16"}, "dot_general: preferred_element_type must be a dtype"),
        ({"rhs": [[1.0]]}, "dot_general: rhs .* wrap it in jnp.asarray"),
        ({"implementation": "cuda"}, "dot_general: implementation must be"),
        ({"implementation": "native", "rhs": integers((7, 3), F32)}, r"not float16\[5,7\] and"),
        ({"implementation": "native", "preferred_element_type": BF16}, "not bfloat16; use"),
        ({"implementation": "native", "precision": "F16_F16_F32"}, "takes one lax.Precision"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    given = {"lhs": integers((5, 7)), "rhs": integers((7, 3)), "dimension_numbers": MATRICES}
    with pytest.raises((TypeError, ValueError), match=message):
        ho.dot_general(**given | options)
