"""The four formats in NumPy, from their definitions, and ways to store matrices in them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from dot.oracle import BF16, F16, F32, wide

import jax_halfops as ho

FP8, E8M0 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e8m0fnu)
FORMATS = ["mxfp4", "int4", "fp8", "int8"]


def _small_float(code, exponent_bits, digits):
    sign, exponent = code >> exponent_bits + digits, code >> digits & 2**exponent_bits - 1
    significand = (exponent > 0) + code % 2**digits / 2**digits
    return (-1.0) ** sign * significand * 2.0 ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1)


# What each code means, before zero points and scales.
NUMBERS = {
    "mxfp4": np.array([_small_float(code, 2, 1) for code in range(16)]),
    "int4": np.arange(16.0),
    "fp8": np.array([np.nan if x % 128 == 127 else _small_float(x, 4, 3) for x in range(256)]),
    "int8": np.array([x - 256.0 * (x > 127) for x in range(256)]),
}


class Storage(NamedTuple):
    format: str
    block: tuple[int | None, int | None] = (1, 32)  # Outputs and inputs; None is the whole side.
    scales: np.dtype | None = F32  # None for a plain array. MXFP4 has uint8 unless this is E8M0.
    words: str = "uint8"  # Of packed values; or "int32", or "runs" for gpt-oss's extra axis.
    zeros: str | None = None

    def __str__(self):
        return "-".join(str(x).replace(" ", "") for x in self if x is not None)

    @property
    def is_packed(self):
        return self.format in ("mxfp4", "int4")

    def block_of(self, shape):
        return [size or length for size, length in zip(self.block, shape[-2:], strict=True)]

    def scales_shape(self, shape):
        pairs = zip(shape[-2:], self.block_of(shape), strict=True)
        return *shape[:-2], *(-(-length // size) for length, size in pairs)

    def per_weight(self, x, shape):
        """From an element for each block."""
        rows, columns = (
            np.arange(n) // size for n, size in zip(shape[-2:], self.block_of(shape), strict=True)
        )
        return x[..., rows, :][..., columns]


# Those of real checkpoints. Between them they have each kind of array.
GPT_OSS = Storage("mxfp4", words="runs")
KIMI = Storage("int4", (1, 32), BF16, "int32")
AWQ = Storage("int4", (1, 128), F16, zeros="uint8")
DEEPSEEK = Storage("fp8", (128, 128))
BY_ROWS = Storage("int8", (1, None))
COMMON = [GPT_OSS, KIMI, AWQ, DEEPSEEK, BY_ROWS]
PLAIN = [Storage("int8", (None, None), None), Storage("fp8", (None, None), None)]


def stored(storage, codes, scales=None, zeros=None):
    """`codes` has an integer for each weight. MXFP4's scales are bytes."""
    values = np.asarray(codes).astype(np.uint8)
    if not storage.is_packed:
        values = values.view(FP8 if storage.format == "fp8" else np.int8)
    elif storage.words == "int32":
        nibbles = values.reshape(*values.shape[:-1], -1, 8).astype(np.uint32)
        values = (nibbles * 16 ** np.arange(8, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)
    else:
        values = values[..., ::2] + 16 * values[..., 1::2]
        values = values.reshape(*values.shape[:-1], -1, 16) if storage.words == "runs" else values
    if storage.scales is None:
        return values
    if storage.format == "mxfp4":
        scales = np.asarray(scales).astype(np.uint8).view(E8M0 if storage.scales == E8M0 else "u1")
    else:
        scales = np.asarray(scales).astype(storage.scales)
    zeros = np.asarray(zeros).astype(storage.zeros) if storage.zeros else None
    return ho.Quantized(values, scales, storage.format, zeros)


def factors(storage, scales):
    if storage.format != "mxfp4":
        return wide(scales)
    exponents = np.asarray(scales).view(np.uint8)
    return np.where(exponents == 255, np.nan, 2.0 ** (wide(exponents) - 127))


def unscaled(storage, matrices):
    """The weights before their scales, in float64."""
    if storage.scales is None:
        return NUMBERS[storage.format][np.asarray(matrices).view(np.uint8)]
    codes = np.ascontiguousarray(matrices.values).view(np.uint8)
    if storage.is_packed:
        codes = np.stack([codes % 16, codes // 16], -1).reshape(
            *codes.shape[: matrices.scales.ndim - 1], -1
        )
    numbers = NUMBERS[storage.format][codes]
    if matrices.zeros is not None:
        return numbers - storage.per_weight(wide(matrices.zeros), numbers.shape)
    return numbers - 8 * (storage.format == "int4")


def weights(storage, matrices):
    numbers = unscaled(storage, matrices)
    if storage.scales is None:
        return numbers
    return numbers * storage.per_weight(factors(storage, matrices.scales), numbers.shape)


def block_reduce(function, storage, x):
    """`function` is a ufunc, such as `np.add`."""
    for axis, size in zip((-2, -1), storage.block_of(x.shape), strict=True):
        x = function.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return x
