"""ragged_dot and moe with quantized matrices, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide
from moe import whole_numbers as layers
from ragged.oracle import IMPLEMENTATIONS

import jax_halfops as ho
from jax_halfops._quantized import xla
from quantized import oracle, whole_numbers
from quantized.oracle import AWQ, BY_ROWS, DEEPSEEK, GPT_OSS, KIMI, PLAIN, Storage
from quantized.whole_numbers import Layer, Product

on_each = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


@functools.partial(jax.jit, static_argnums=(1, 2))
def row_and_column_sums(matrices, dtype, implementation):
    """Of each matrix, as a product with ones and as its gradient."""
    (count, _, inputs), options = matrices.shape, {"implementation": implementation}
    y, pullback = jax.vjp(
        lambda x: ho.ragged_dot(x, matrices, np.ones(count, "i4"), transpose_rhs=True, **options),
        jnp.ones((count, inputs), dtype),
    )
    return y, *pullback(jnp.ones_like(y))


def every_scale(rng, storage, are_powers):
    """For floats, each exponent of their type, and NaN."""
    if storage.format == "mxfp4":
        return np.arange(256)
    info = jnp.finfo(storage.scales)
    powers = 2.0 ** np.resize(np.arange(info.minexp - 1, info.maxexp), 255)
    digits = 1 if are_powers else rng.uniform(1, 1.99, 255) * rng.choice([-1, 1], 255)
    return np.append(powers * digits, np.nan)


def assert_keeps_the_promise(result, exact, scales, dtype):
    info, result, size = jnp.finfo(dtype), wide(result), abs(exact)
    ulp = 2.0 ** (np.floor(np.log2(np.fmax(size, float(info.tiny)))) - info.nmant)
    is_normal = (size >= float(info.tiny)) & (size <= float(info.max))
    is_exact = is_normal & (abs(np.frexp(scales)[0]) == 0.5)
    is_right = abs(result - exact) <= np.where(is_exact | (exact == 0), 0, 2 * ulp)
    is_right |= np.isnan(exact) & np.isnan(result)
    is_right |= (result == 0) & (np.minimum(size, abs(scales)) < 2.0**-126)
    is_right |= (result == np.copysign(np.inf, exact)) & (size > float(info.max))
    wrong = [(x[~is_right][:5]) for x in np.broadcast_arrays(result, exact, scales)]
    assert is_right.all(), "got {}, not {}, at the scales {}".format(*wrong)


@on_each
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    "storage",
    [GPT_OSS, KIMI, AWQ._replace(block=(1, 32)), KIMI._replace(scales=F32), DEEPSEEK, BY_ROWS],
    ids=str,
)
def test_every_code_at_every_scale_in_both_directions(storage, dtype, implementation):
    """Each matrix has one scale, and one weight in each row and column that need not be zero."""
    rng, count = np.random.default_rng(0), len(oracle.NUMBERS[storage.format])
    side = max(count, 64)
    shape, (group, row) = (256, side, side), np.indices((256, side))
    blocks = storage.scales_shape(shape)
    for are_powers in (True, False):
        zeros = rng.integers(0, 16, blocks) if storage.zeros else np.full(blocks, 8)
        codes = storage.per_weight(zeros.astype("u1"), shape) * (storage.format == "int4")
        column = rng.permuted(row, axis=1)
        codes[group, row, column] = rng.permuted(row, axis=1) % count
        scales = np.broadcast_to(every_scale(rng, storage, are_powers)[:, None, None], blocks)
        matrices = oracle.stored(storage, codes, scales, zeros)
        exact, factors = oracle.weights(storage, matrices), oracle.factors(storage, matrices.scales)
        forward, backward = row_and_column_sums(matrices, dtype, implementation)
        assert_keeps_the_promise(forward, exact.sum(2), factors[:, :1, 0], dtype)
        assert_keeps_the_promise(backward, exact.sum(1), factors[:, :1, 0], dtype)


@on_each
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("zero", "kind"), [(129, "uint8"), (-129, "int16"), (-(2**31), "int32"), (2**32 - 1, "uint32")]
)
def test_a_traced_zero_point_out_of_range_gives_nan(zero, kind, dtype, implementation):
    @jax.jit
    def sums(zeros):
        matrices = ho.Quantized(jnp.ones((2, 8, 16), "uint8"), jnp.ones((2, 8, 1)), "int4", zeros)
        return row_and_column_sums(matrices, dtype, implementation)

    zeros = np.full((2, 8, 1), 128, kind)
    zeros[1, 3] = zero
    forward, backward = map(wide, sums(zeros))
    np.testing.assert_array_equal(forward, np.where(zeros[..., 0] == 128, 16 - 32 * 128, np.nan))
    np.testing.assert_array_equal(backward, [[-127 * 8, -128 * 8] * 16, [np.nan] * 32])


PRODUCTS = [
    Product(GPT_OSS, 1, 72, 96, 3, has_bias=True),
    Product(Storage("mxfp4", scales=oracle.E8M0, words="int32"), 300, 136, 288, 4, F16, True),
    Product(KIMI, 40, 200, 160, 5, other_groups=3),
    Product(AWQ, 150, 64, 352, 3, F16, has_bias=True),
    Product(Storage("int4", (8, None), zeros="int32"), 9, 40, 64, 2),
    Product(DEEPSEEK, 700, 264, 336, 6, has_bias=True, other_groups=2),
    Product(Storage("fp8", (None, None), BF16), 17, 24, 48, 3, F16),
    Product(Storage("fp8", (1, 32), oracle.E8M0), 90, 40, 112, 3),
    Product(BY_ROWS, 33, 136, 208, 4, F16, True, True),
    Product(PLAIN[0], 70, 48, 80, 3, transpose=False, has_bias=True),
    Product(PLAIN[1], 70, 48, 80, 3, F16),
    # These take the XLA form.
    Product(Storage("int8", (2, 8)), 20, 7, 21, 3),
    Product(PLAIN[1], 20, 5, 9, 3, transpose=False),
]


@on_each
@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_a_products_sums_are_exact(case, implementation):
    whole_numbers.check(np.random.default_rng(0), case, implementation, draws=4)


@pytest.mark.parametrize("seed", range(10))
def test_the_xla_form_is_exact_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    whole_numbers.check(rng, whole_numbers.random_product(rng, 300, 300), "xla", draws=2)
    whole_numbers.check(rng, whole_numbers.random_layer(rng, 50, 100), "xla")


@pytest.mark.parametrize(
    "case",
    [
        Product(DEEPSEEK, 50, 300, 160, 3, has_bias=True),
        Product(AWQ._replace(words="runs"), 51, 77, 160, 3, F16),
        Product(PLAIN[0], 52, 99, 160, 3, transpose=False, has_bias=True),
    ],
    ids=str,
)
def test_the_xla_form_unpacks_a_large_matrix_in_slices(case, monkeypatch):
    monkeypatch.setattr(xla, "_DECODING_STEP_BYTES", 10_000)
    whole_numbers.check(np.random.default_rng(0), case, "xla", draws=2)


def layer(shape, dtype, arrangement, w_in, w_out, **options):
    return Layer(layers.Layer(*shape, dtype, arrangement, True, **options), w_in, w_out)


LAYERS = [
    layer((1, 96, 160, 8, 4), BF16, "interleaved", GPT_OSS, GPT_OSS),
    layer((20, 160, 96, 5, 2), F16, "pair", AWQ, AWQ, left_out=("biases",)),
    layer((300, 272, 144, 4, 2), BF16, "halves", DEEPSEEK, DEEPSEEK, activation="gelu"),
    layer((70, 64, 96, 3, 1), F16, "no gate", BY_ROWS, KIMI, left_out=("weights",)),
    layer((9, 64, 40, 3, 2), BF16, "halves", KIMI, None),
    layer((9, 40, 64, 3, 2), BF16, "pair", None, GPT_OSS),
]


@on_each
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_layers_sums_are_exact(case, implementation):
    whole_numbers.check(np.random.default_rng(0), case, implementation, draws=3)


@on_each
def test_a_pair_may_be_half_quantized_and_an_unused_expert_may_be_nan(implementation):
    case, rng = layer((6, 64, 32, 3, 2), BF16, "pair", KIMI, GPT_OSS), np.random.default_rng(0)
    arrays, frozen, _, cotangent = case.draw(rng)
    choices = rng.integers(-1, 2, (6, 2), np.int32)
    frozen["w_in"][0].scales[2], frozen["w_out"].scales[2] = np.nan, 255
    frozen["w_in"] = frozen["w_in"][0], arrays["up"].mT
    operands = arrays, frozen, choices, cotangent
    results = jax.jit(functools.partial(case.run, implementation=implementation))(*operands)
    case.assert_exact(results, *operands)


@pytest.mark.parametrize("storage", [GPT_OSS, AWQ, DEEPSEEK], ids=str)
def test_float32_rows_use_the_weights_unrounded(storage):
    rng = np.random.default_rng(0)
    q = ho.quantize(rng.standard_normal((1, 32, 32), F32), storage.format)
    with jax.default_matmul_precision("highest"):
        y = ho.ragged_dot(np.eye(32, dtype=F32), q, np.int32([32]), transpose_rhs=True)
    np.testing.assert_array_equal(y, oracle.weights(storage, q)[0].T.astype(F32), strict=True)


def dot(rows, matrices, implementation, dtype=BF16):
    """One row by one matrix."""
    rows, options = np.asarray([rows], dtype), {"implementation": implementation}
    return wide(ho.ragged_dot(rows, matrices, np.int32([1]), transpose_rhs=True, **options))[0]


def padded(numbers, length=64, fill=0):
    return np.pad(numbers, (0, length - len(numbers)), constant_values=fill)


def eight_rows(storage, codes, scales, zeros=None):
    """One matrix whose rows are alike, and enough for the kernels."""
    return oracle.stored(storage, *(np.tile(x, (1, 8, 1)) for x in (codes, scales, zeros)))


@on_each
@pytest.mark.parametrize(("inputs", "expected"), [(130, 136), (144, 192)])
def test_a_short_last_block_has_its_own_scale(inputs, expected, implementation):
    q = ho.Quantized(np.ones((1, 8, inputs), oracle.FP8), np.float32([[[1, 4]]]), "fp8")
    assert dot(np.ones(inputs), q, implementation).tolist() == [expected] * 8


@on_each
@pytest.mark.parametrize(("scale", "expected"), [(127, 61), (128, 122), (255, np.nan)])
def test_mxfp4_has_its_first_input_in_the_low_nibble(scale, expected, implementation):
    values = np.tile(padded([0x72], 32).astype(np.uint8), (1, 8, 1))
    q = ho.Quantized(values, np.full((1, 8, 2), scale, np.uint8), "mxfp4")
    np.testing.assert_array_equal(dot(padded([1, 10]), q, implementation), [expected] * 8)


@on_each
def test_float16_rows_overflow_neither_before_a_small_scale_nor_in_a_large_one(implementation):
    sixes = eight_rows(GPT_OSS, np.full(64, 7), [117, 117])
    assert dot(np.full(64, 256), sixes, implementation, F16).tolist() == [96] * 8
    half = eight_rows(GPT_OSS, padded([1]), [143, 143])
    assert dot(padded([2.0**-10]), half, implementation, F16).tolist() == [32] * 8


@on_each
def test_int4_codes_are_unsigned_less_their_zero(implementation):
    q = eight_rows(KIMI, padded([2, 10, 7, 0]), [1, 1])
    assert [dot(row, q, implementation)[0] for row in np.eye(4, 64)] == [-6, 2, -1, -8]
    q = eight_rows(AWQ, padded([3]), [-0.5], [0])
    assert dot(padded([1]), q, implementation).tolist() == [-1.5] * 8


@on_each
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("zero", "held_as"), [(128, "uint8"), (-128, "int8"), (127, "int8"), (-128, "int16")]
)
def test_the_farthest_zero_points_are_exact(zero, held_as, dtype, implementation):
    q = eight_rows(AWQ._replace(zeros=held_as), padded([1, 15]), [1], [zero])
    weights = [dot(row, q, implementation, dtype)[0] for row in np.eye(3, 64)]
    assert weights == [1 - zero, 15 - zero, -zero]


@pytest.mark.parametrize("shape", [(0, 2, 8, 32), (4, 0, 8, 32), (4, 2, 0, 32), (4, 2, 8, 0)])
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_an_empty_product_is_zero(shape, format):
    m, count, outputs, inputs = shape
    q = ho.quantize(np.ones((count, outputs, inputs), F32), format)
    y, pullback = jax.vjp(
        lambda x: ho.ragged_dot(x, q, np.ones(count, "i4"), transpose_rhs=True),
        np.ones((m, inputs), BF16),
    )
    assert q.dequantize().shape == q.shape == shape[1:]
    assert wide(y).tolist() == np.zeros((m, outputs)).tolist()
    assert wide(pullback(y + 1)[0]).tolist() == np.zeros((m, inputs)).tolist()
