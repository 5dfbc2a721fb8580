"""What `Quantized` and `quantize` take, and what they and the ops say to the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide

import jax_halfops as ho
from quantized import oracle, whole_numbers
from quantized.oracle import FP8


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


words = functools.partial(ones, dtype=np.uint8)
FP8_704 = ho.Quantized(ones(2, 192, 704, dtype=FP8), ones(2, 2, 6), "fp8")


@pytest.mark.parametrize(
    ("sides", "scales", "block"),
    [
        ((130, 130), (2, 2), (128, 128)),
        ((192, 704), (2, 6), (128, 128)),
        ((5, 96), (5, 1), (1, 96)),
        ((5, 96), (1, 2), (5, 64)),
        ((1, 3), (1, 3), (1, 1)),
    ],
)
def test_the_shapes_tell_the_blocks(sides, scales, block):
    q = ho.Quantized(ones(4, 3, *sides, dtype=np.int8), ones(4, 3, *scales), "int8")
    assert (q.shape, q.ndim, q.format) == ((4, 3, *sides), 4, "int8")
    assert (q.block.outputs, q.block.inputs) == block


@pytest.mark.parametrize("seed", range(24))
def test_dequantize_follows_the_formats_definitions(seed):
    rng = np.random.default_rng(seed)
    storage = whole_numbers.random_storage(rng)
    shape = *[(), (2,), (2, 3)][seed % 3], 137, 160
    blocks = storage.scales_shape(shape)
    scales = rng.integers(2, 256, blocks) if storage.format == "mxfp4" else rng.normal(size=blocks)
    codes = rng.integers(len(oracle.NUMBERS[storage.format]), size=shape)
    q = oracle.stored(storage, codes, scales, rng.integers(0, 17, blocks))
    dtype = [F32, BF16, F16][seed // 3 % 3]
    with np.errstate(over="ignore"):
        exact = oracle.weights(storage, q).astype(F32).astype(dtype)
    assert (q.shape, q.dequantize(dtype.name).dtype) == (shape, dtype)
    np.testing.assert_array_equal(wide(q.dequantize(dtype)), wide(exact))


def test_it_holds_the_arrays_that_it_is_given():
    values, scales, zeros = words(8, 16), jnp.ones((8, 1)), ones(8, 1, dtype=np.int64)
    q = ho.Quantized(values, scales, "int4", zeros)
    assert all(x is y for x, y in zip(jax.tree.leaves(q), (values, scales, zeros), strict=True))
    assert repr(q) == (
        "Quantized(values=uint8[8,16], scales=float32[8,1], format='int4', zeros=int64[8,1])"
    )
    assert q.dequantize().tolist() == [[0, -1] * 16] * 8
    with pytest.raises(AttributeError, match="make a new one"):
        q.scales = scales


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((words(8, 16), ones(8, 1), "nf4"), ValueError, "'fp8' or 'int8', got 'nf4'"),
        ((words(8, 16), "int4", ones(8, 1)), ValueError, "format must be .* got ndarray"),
        ((words(8, 16), None, "int4"), TypeError, "scales must be a numeric array"),
        ((words(8, 16), ones(8, 1), "fp8"), TypeError, r"\.view\(jnp.float8_e4m3fn\)"),
        ((ones(8, 16), ones(8, 1), "int8"), TypeError, "must be int8, .* ho.quantize"),
        ((ones(8, 32, dtype=np.int8), ones(8, 1), "int4"), TypeError, "uint8 or int32.*pack"),
        ((ones(8, 4, dtype=np.uint32), ones(8, 1), "int4"), TypeError, r"\.view\('uint8'\)"),
        ((ones(8, 8, dtype=jnp.float8_e4m3fnuz), ones(8, 1), "fp8"), TypeError, "; call ho.quant"),
        ((words(8, 16), ones(8, 1), "int8"), TypeError, "subtract the zero point"),
        ((words(8, 16), ones(8, 1), "mxfp4"), TypeError, "uint8 or float8_e8m0fnu"),
        ((words(8, 16), words(8, 1), "int4"), TypeError, "scales must be floats"),
        ((words(8, 16), words(8, 1), "mxfp4", words(8, 1)), ValueError, "only int4 has zeros"),
        ((words(8, 16), ones(8, 1), "int4", ones(8, 1)), TypeError, "if they are whole"),
        ((words(8, 16), ones(8, 1), "int4", words(1, 1)), ValueError, "unpack the zeros"),
        ((words(2, 8, 32), ones(2, 8), "int4"), ValueError, r"scales\[\.\.\., None\]"),
        ((words(2, 8, 32), ones(1, 8, 1), "int4"), ValueError, "leading sizes"),
        ((words(16), ones(1), "int4"), ValueError, r"\[\.\.\.,outputs,inputs\]"),
        ((words(8, 24), ones(8, 1), "int4"), ValueError, "48 inputs, .* multiple of 32"),
        ((words(8, 32), words(8, 1), "mxfp4"), ValueError, r"pass \[\.\.\.,8,2\]"),
        ((words(8, 48), ones(8, 4), "int4"), ValueError, r"96 inputs into 4.*\[1, 2, 3, 6, "),
        ((ones(384, 8, dtype=FP8), ones(4, 1), "fp8"), ValueError, "384 outputs.*as a pair"),
    ],
)
def test_arrays_that_are_no_matrices_are_refused(arguments, error, words):
    with pytest.raises(error, match=f"Quantized: .*{words}"):
        ho.Quantized(*arguments)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put], ids=["host", "device"])
@pytest.mark.parametrize(
    ("zero", "dtype"), [(129, "uint8"), (-129, "int16"), (-(2**31), "int32"), (2**32 - 1, "uint32")]
)
def test_zero_points_that_the_kernels_would_round_are_refused(zero, dtype, place):
    zeros = place(np.array([[8], [zero]], dtype))
    with pytest.raises(ValueError, match=f"Quantized: zeros must lie from -128 to 128.*{zero}"):
        ho.Quantized(words(2, 16), ones(2, 1), "int4", zeros)


def test_zero_points_may_be_traced_or_abstract_or_closed_over():
    def weights(zeros):
        return ho.Quantized(words(2, 16), ones(2, 1), "int4", zeros).dequantize()[:, 0]

    zeros = jnp.int32([[-128], [128]])
    assert jax.jit(weights)(zeros).tolist() == [129, -127]
    assert jax.jit(lambda: weights(zeros))().tolist() == [129, -127]
    abstract = jax.ShapeDtypeStruct(zeros.shape, zeros.dtype)
    assert ho.Quantized(words(2, 16), ones(2, 1), "int4", abstract).zeros is abstract


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: x[..., : x.shape[-1] // 2], ValueError, "352 inputs and their 3 scales"),
        (lambda x: np.concatenate([x, x], 1), ValueError, "384 outputs .* as a pair"),
        (lambda x: x.astype(BF16), TypeError, "fp8 values must be float8_e4m3fn"),
        (lambda x: x if x.dtype == FP8 else None, TypeError, "scales must be a numeric array"),
    ],
    ids=["cut", "joined", "cast", "filtered"],
)
def test_arrays_that_no_longer_match_are_refused(change, error, words):
    q, x = jax.tree.map(change, FP8_704), ones(2, 704, dtype=BF16)
    with pytest.raises(error, match=f"ragged_dot: rhs: .*{words}"):
        ho.ragged_dot(x, q, np.int32([1, 1]), transpose_rhs=True)
    with pytest.raises(error, match=f"moe: w_in: .*{words}"):
        ho.moe(x, np.int32([[0], [1]]), None, q, ones(2, 704, 192), transpose=True)
    with pytest.raises(error, match=f"dequantize: .*{words}"):
        q.dequantize()


def test_a_gate_and_an_up_matrix_with_short_blocks_are_right_as_a_pair():
    gate, up = (
        ho.Quantized(ones(1, 192, 16, dtype=FP8), np.float32(scales).reshape(1, 2, 1), "fp8")
        for scales in ([8, 16], [1 / 16, 1 / 4])
    )
    w_out = ones(1, 16, 192, dtype=BF16)
    y = ho.moe(ones(1, 16, dtype=BF16), np.int32([[0]]), None, (gate, up), w_out, transpose=True)
    assert y.tolist() == [[128 * 128 * 1 + 64 * 256 * 4] * 16]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"transpose_rhs": False}, ValueError, r"transpose_rhs=True.*quantize w\.mT"),
        ({"lhs": ones(2, 192, dtype=BF16)}, ValueError, r"by fp8\[2,192,704\] sums 192 terms"),
        ({"lhs": ones(2, 704, dtype=np.int8)}, TypeError, "real floats of 16 bits or more"),
        ({"preferred_element_type": "int32"}, TypeError, "real floats of 16 bits or more"),
        ({"lhs": ones(2, 704), "implementation": "native"}, TypeError, "takes a half type"),
        ({"bias": ones(2, 704)}, ValueError, r"needs \[2,192\]"),
        ({"rhs": jax.tree.map(lambda x: x[0], FP8_704)}, ValueError, r"rhs \[g,n,k\]"),
    ],
)
def test_ragged_dot_refuses(changes, error, words):
    given = {"lhs": ones(2, 704, dtype=BF16), "rhs": FP8_704, "transpose_rhs": True}
    with pytest.raises(error, match=f"ragged_dot: .*{words}"):
        ho.ragged_dot(group_sizes=np.int32([1, 1]), **given | changes)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"transpose": False}, ValueError, r"pass transpose=True.*quantize w\.mT"),
        ({"w_out": FP8_704}, ValueError, r"w_out is fp8\[2,192,704\].*round, quantize w\.mT"),
        ({"w_in": FP8_704.values}, TypeError, "as ho.Quantized"),
        ({"x": ones(2, 704), "implementation": "native"}, TypeError, "float16 or bfloat16"),
    ],
)
def test_moe_refuses(changes, error, words):
    given = {"x": ones(2, 704, dtype=BF16), "w_in": FP8_704, "w_out": ones(2, 704, 192)}
    with pytest.raises(error, match=f"moe: .*{words}"):
        ho.moe(experts=np.int32([[0], [1]]), weights=None, **given | {"transpose": True} | changes)


@pytest.mark.parametrize(
    ("w", "format", "group", "error", "words"),
    [
        (ones(8, 32), "fp4", None, ValueError, "format must be"),
        (words(8, 32), "int8", None, TypeError, "must be floats"),
        (ones(32), "int8", None, ValueError, "outputs,inputs"),
        (ones(32, 8), "int4", None, ValueError, r"multiple of 32 .* w\.mT"),
        (ones(8, 64), "mxfp4", 64, ValueError, "groups of 32"),
        (ones(8, 192), "int4", 96, ValueError, "power of two, or 192"),
        (ones(8, 192), "int4", -1, ValueError, "power of two, or 192"),
        (ones(8, 192), "int4", 32.0, TypeError, "must be an integer"),
    ],
)
def test_quantize_refuses(w, format, group, error, words):
    with pytest.raises(error, match=f"quantize: .*{words}"):
        ho.quantize(w, format, group=group)


def test_dequantize_refuses_an_integer_type():
    with pytest.raises(TypeError, match="dequantize: dtype must be a float type"):
        FP8_704.dequantize("int8")
