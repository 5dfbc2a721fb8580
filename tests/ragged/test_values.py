"""What ragged_dot promises of its results and its gradients, and the arguments that it takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, assert_equal, assert_rounded_once, normal, wide
from jax import lax

import jax_halfops as ho
from ragged import oracle
from ragged.oracle import both_passes

each_implementation = pytest.mark.parametrize("implementation", oracle.IMPLEMENTATIONS)
LHS, RHS, COTANGENT = oracle.operands(np.random.default_rng(0), 16, 8, 24, 4)
SIZES = np.int32([8, 0, 5, 0])


@each_implementation
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (50, 13, 7, 3), (70, 16, 24, 9), (3, 8, 5, 40)])
def test_both_passes_are_exact_for_any_sizes(shape, dtype, implementation):
    rng = np.random.default_rng(0)
    operands = oracle.operands(rng, *shape, dtype)
    for _ in range(8):
        sizes, offset = oracle.random_sizes(rng, shape[0], shape[3] + 2), rng.integers(-1, 4)
        results = both_passes(*operands, sizes, offset, implementation=implementation)
        assert [x.dtype for x in results] == [dtype] * 3
        oracle.assert_exact(results, oracle.all_three(*operands, sizes, offset))


@each_implementation
def test_empty_groups_and_unused_rows_get_zeros_and_spread_no_nan(implementation):
    lhs, rhs, cotangent = LHS.copy(), RHS.copy(), COTANGENT.copy()
    lhs[13:] = cotangent[13:] = rhs[1] = rhs[3] = np.nan
    results = both_passes(lhs, rhs, cotangent, SIZES, implementation=implementation)
    oracle.assert_exact(results, oracle.all_three(LHS, RHS, COTANGENT, SIZES))
    y, dlhs, drhs = map(wide, results)
    assert not any(x.any() for x in (y[13:], dlhs[13:], drhs[1::2]))


@each_implementation
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_long_sums_are_rounded_once(dtype, implementation):
    lhs, rhs = normal((1100, 8), dtype), normal((2, 8, 8), dtype)
    drhs = both_passes(lhs, rhs, lhs[::-1], np.int32([1100, 0]), implementation=implementation)[2]
    assert_rounded_once(drhs[0], lhs.T, lhs[::-1])
    y = ho.ragged_dot(lhs.T, lhs[None], np.array([8]), implementation=implementation)
    assert_rounded_once(y, lhs.T, lhs)


@each_implementation
def test_a_transposed_rhs_gives_the_same_and_a_transposed_gradient(implementation):
    def call(lhs, rhs):
        return ho.ragged_dot(lhs, rhs, SIZES, transpose_rhs=True, implementation=implementation)

    y, pullback = jax.vjp(call, LHS, RHS.mT)
    dlhs, drhs = pullback(COTANGENT)
    oracle.assert_exact((y, dlhs, drhs.mT), oracle.all_three(LHS, RHS, COTANGENT, SIZES))


@each_implementation
@pytest.mark.parametrize(
    ("shape", "rows", "result"),
    [((70, 24, 40, 3), BF16, F32), ((300, 9, 5, 2), F16, F32), ((33, 48, 16, 4), BF16, F16)],
)
def test_half_rows_by_float32_matrices_are_exact(shape, rows, result, implementation):
    rng = np.random.default_rng(0)
    lhs, rhs, cotangent = oracle.operands(rng, *shape, F32)
    bias, sizes = oracle.whole(rng, rhs[:, 0].shape, F32), oracle.random_sizes(rng, *shape[::3])
    given = lhs.astype(rows), rhs, cotangent.astype(result), bias, sizes
    options = {"preferred_element_type": result, "implementation": implementation}
    results = oracle.both_passes_with_bias(*given, **options)
    assert [x.dtype for x in results] == [result, rows, F32, F32]
    oracle.assert_exact(results, oracle.with_bias(*given))


@each_implementation
@pytest.mark.parametrize(("dtype", "bits"), [(F16, 11), (BF16, 15)])
@pytest.mark.parametrize("m", [4, 16, 128])
def test_a_float32_cotangent_keeps_its_range_and_digits(m, dtype, bits, implementation):
    """Each pair of its terms is too large for float16, and cancels but for its last bit."""
    bits = bits if implementation == "native" else 11  # On a GPU, XLA has only TF32.
    lhs, rhs = np.ones((m, 8), dtype), np.ones((2, 8, 8), dtype)
    cotangent = np.tile(np.float32(np.eye(2) * (2**bits + 1) - 2 ** (bits - 1)) * 128, (m // 2, 4))
    options = {"preferred_element_type": F32, "implementation": implementation}
    results = both_passes(lhs, rhs, cotangent, np.int32([2, 2]), **options)
    assert [x.dtype for x in results] == [F32, dtype, dtype]
    oracle.assert_exact(results, oracle.all_three(lhs, rhs, cotangent, [2, 2]))


@each_implementation
@pytest.mark.parametrize("transposed", [False, True])
def test_a_float32_cotangent_of_many_rows_gives_small_matrices_their_gradient(
    transposed, implementation
):
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 500, 13, 24, 2, BF16)
    sizes, options = np.int32([190, 301]), {"implementation": implementation}

    def call(w):
        w = w.mT if transposed else w
        return ho.ragged_dot(lhs, w, sizes, None, F32, transpose_rhs=transposed, **options)

    gradient = jax.jit(lambda w: jax.vjp(call, w)[1](cotangent.astype(F32)))(rhs)
    oracle.assert_exact(gradient, oracle.all_three(lhs, rhs, cotangent, sizes)[2:])


@each_implementation
def test_an_infinity_beside_a_float32_cotangent_makes_no_nan(implementation):
    lhs, rhs, cotangent = abs(LHS), abs(RHS), np.ones(COTANGENT.shape, F32)
    lhs[0, 0] = rhs[0, 1, 0] = cotangent[9, 0] = np.inf
    options = {"preferred_element_type": F32, "implementation": implementation}
    results = both_passes(lhs, rhs, cotangent, SIZES, **options)
    with np.errstate(invalid="ignore"):
        oracle.assert_exact(results, oracle.all_three(lhs, rhs, cotangent, SIZES))
    assert not any(np.isnan(wide(x)).any() for x in results)


def test_real_operands_get_the_real_part_of_a_complex_cotangent():
    cotangent = COTANGENT.astype(np.complex64) * (1 + 2j)
    operands = LHS.astype(F32), RHS.astype(F32), cotangent, SIZES
    _, *gradients = both_passes(*operands, preferred_element_type="complex64")
    oracle.assert_exact(gradients, oracle.all_three(LHS, RHS, COTANGENT, SIZES)[1:])


def test_four_bit_integers_give_a_wider_result():
    operands = (x.astype(np.int8).astype(jnp.int4) for x in (LHS, RHS))
    y = ho.ragged_dot(*operands, SIZES, preferred_element_type="int32")
    assert_equal(y, oracle.product(LHS, RHS, SIZES))


@pytest.mark.parametrize(("dtype", "result"), [("int4", None), ("int32", "int8")])
def test_a_narrow_integer_result_wraps(dtype, result):
    operands = (x.astype(np.int8).astype(jnp.dtype(dtype)) for x in (LHS, RHS))
    y = ho.ragged_dot(*operands, SIZES, preferred_element_type=result)
    assert_equal(y, oracle.product(LHS, RHS, SIZES).astype(np.int32).astype(y.dtype))
    assert y.dtype == (result or dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "complex64", "float8_e4m3fn"])
def test_other_dtypes_agree_with_numpy(dtype):
    with jax.enable_x64(True):
        y = ho.ragged_dot(LHS.astype(F32).astype(dtype), RHS.astype(F32).astype(dtype), SIZES)
    np.testing.assert_array_equal(y, oracle.product(LHS, RHS, SIZES).astype(dtype), strict=True)


@pytest.mark.parametrize("preferred", [None, F32, "float32", BF16])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F32, F32), (BF16, F32)])
def test_the_result_has_the_type_that_lax_gives(dtypes, preferred):
    operands = LHS.astype(dtypes[0]), RHS.astype(dtypes[1]), SIZES
    with jax.numpy_dtype_promotion("standard"):
        ours = jax.eval_shape(lambda: ho.ragged_dot(*operands, "highest", preferred))
        dtype = preferred and jnp.dtype(preferred)
        assert ours == jax.eval_shape(lambda: lax.ragged_dot(*operands, "highest", dtype))


@each_implementation
@pytest.mark.parametrize("shape", [(0, 8, 8, 2), (4, 0, 8, 2), (4, 8, 0, 2), (4, 8, 8, 0)])
def test_a_side_may_be_empty(shape, implementation):
    operands = oracle.operands(np.random.default_rng(0), *shape)
    sizes = np.full(shape[3], 2, np.int32)
    results = both_passes(*operands, sizes, implementation=implementation)
    oracle.assert_exact(results, oracle.all_three(*operands, sizes))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_sizes_and_offsets_on_the_device_of_any_integer_type_clamp(dtype, on_device):
    most = np.iinfo(dtype).max // 2 + 1  # As an int32, the wider ones are zero or negative.
    sizes, offset = np.array([1, 2, most, 3, 0], dtype), np.array([most], dtype)
    with jax.enable_x64(on_device):
        given = jax.device_put((sizes, offset)) if on_device else (sizes, offset)
        y = ho.ragged_dot(LHS, RHS, given[0], group_offset=given[1] if on_device else 1)
    oracle.assert_exact([y], [oracle.product(LHS, RHS, sizes, offset)])


@pytest.mark.parametrize("offset", [2, -1, 2**40, np.int8(2), np.uint64(2**63), np.array([-3])])
def test_an_offset_on_the_host_must_be_in_range(offset):
    with pytest.raises(ValueError, match=r"ragged_dot: group_offset=-?\d+ puts .*use 0 to 1"):
        ho.ragged_dot(LHS, RHS, np.int32([1, 2, 3, 4, 5]), group_offset=offset)


@each_implementation
@pytest.mark.parametrize(
    ("shape", "dtype", "result"),
    [((50, 13, 7, 3), F16, F16), ((70, 200, 45, 3), BF16, BF16), ((9, 8, 40, 5), BF16, F32)],
)
def test_a_bias_is_added_before_the_rounding_and_gets_its_gradient(
    shape, dtype, result, implementation
):
    rng = np.random.default_rng(0)
    lhs, rhs, cotangent = oracle.operands(rng, *shape, dtype)
    operands = lhs, rhs, cotangent.astype(result), oracle.biases_of_three_kinds(rng, rhs)[0]
    options = {"preferred_element_type": result, "implementation": implementation}
    for _ in range(4):
        groups = oracle.random_sizes(rng, shape[0], shape[3] + 2), rng.integers(3)
        results = oracle.both_passes_with_bias(*operands, *groups, **options)
        assert [x.dtype for x in results] == [result, dtype, dtype, F32]
        oracle.assert_exact(results, oracle.with_bias(*operands, *groups))


@each_implementation
def test_a_bfloat16_bias_gets_a_float32_sum_and_no_nan_of_other_rows(implementation):
    x, bias = np.ones((1003, 8), BF16), np.zeros((2, 8), BF16)
    x[1000:] = bias[1] = np.nan
    y, *_, gradient = oracle.both_passes_with_bias(
        x, np.ones((2, 8, 8), BF16), x, bias, np.int32([1000, 0]), implementation=implementation
    )
    assert gradient.dtype == BF16
    assert_equal(gradient, [[1000] * 8, [0] * 8])
    assert_equal(y, [[8] * 8] * 1000 + [[0] * 8] * 3)


@each_implementation
def test_a_bias_serves_transposed_matrices_and_an_empty_sum(implementation):
    bias = COTANGENT[:4]
    for k in (8, 0):
        lhs, rhs = LHS[:, :k], RHS[:, :k]
        options = {"bias": bias, "transpose_rhs": True, "implementation": implementation}
        y = ho.ragged_dot(lhs, rhs.mT, SIZES, **options)
        oracle.assert_exact([y], oracle.with_bias(lhs, rhs, COTANGENT, bias, SIZES)[:1])


@pytest.mark.parametrize(
    "precision", ["highest", lax.Precision.HIGHEST, ["highest"] * 2, "F32_F32_F32"]
)
def test_float32_keeps_its_digits_at_the_highest_precision(precision):
    lhs = np.full((64, 64), 1 + 2**-15, F32)
    y = ho.ragged_dot(lhs, np.ones((1, 64, 64), F32), np.array([64]), precision)
    assert_equal(y, 64 * lhs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": LHS[None]}, ValueError, r"takes lhs \[m,k\].*jax.vmap"),
        ({"rhs": RHS[0]}, ValueError, r"rhs \[g,k,n\]"),
        ({"group_sizes": SIZES[None]}, ValueError, r"group_sizes \[g\]"),
        ({"group_sizes": SIZES.astype(F32)}, TypeError, "group_sizes must be integers"),
        ({"group_sizes": SIZES > 0}, TypeError, "group_sizes must be integers"),
        ({"group_sizes": [8, 0, 5, 0]}, TypeError, "wrap it in jnp.asarray"),
        ({"group_sizes": SIZES[:3]}, ValueError, "lists 3 groups, but .* has 4"),
        ({"group_sizes": np.tile(SIZES, 2)}, ValueError, "or group_offset"),
        ({"group_sizes": SIZES[:3], "group_offset": 0}, ValueError, "sizes of all groups"),
        ({"group_sizes": SIZES[:2], "group_offset": -1}, ValueError, "sizes of all groups"),
        ({"group_offset": 0.0}, TypeError, "group_offset must be integers"),
        ({"group_offset": SIZES}, ValueError, "group_offset must be one integer"),
        ({"bias": RHS[0, 0]}, ValueError, r"bias is .*needs \[4,24\].*broadcast_to"),
        ({"bias": RHS[:, 0].astype(np.complex64)}, TypeError, "cannot hold a bias"),
        ({"bias": [1.0]}, TypeError, "bias must be a numeric array"),
        ({"rhs": RHS.mT}, ValueError, "transpose_rhs=True"),
        ({"transpose_rhs": "no"}, TypeError, "transpose_rhs must be True or False"),
        ({"precision": "best"}, ValueError, "[Pp]recision"),
        ({"preferred_element_type": "int32"}, TypeError, "cannot hold"),
        ({"implementation": "cuda"}, ValueError, "implementation must be"),
        ({"implementation": "native", "preferred_element_type": F16}, TypeError, "not bfloat16 to"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_op(change, error, message):
    with pytest.raises(error, match=f"ragged_dot: .*{message}"):
        ho.ragged_dot(**{"lhs": LHS, "rhs": RHS, "group_sizes": SIZES} | change)


def test_a_symbolic_number_of_sizes_must_cover_the_groups():
    sizes = jax.ShapeDtypeStruct(jax.export.symbolic_shape("g"), np.int32)
    with pytest.raises(ValueError, match=r"ragged_dot: .*constrain a symbolic"):
        jax.eval_shape(lambda x: ho.ragged_dot(LHS, RHS, x, group_offset=0), sizes)


def test_a_side_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"ragged_dot: .*over 2\^30"):
        jax.eval_shape(ho.ragged_dot, jax.ShapeDtypeStruct((2**30 + 1, 8), BF16), RHS, SIZES)
