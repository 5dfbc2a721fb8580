"""The four formats: which dtypes hold them, and which numbers their bits mean."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Format = Literal["mxfp4", "int4", "fp8", "int8"]

_WORDS = jnp.dtype(jnp.uint8), jnp.dtype(jnp.int32)
VALUE_DTYPES: dict[Format, tuple[np.dtype, ...]] = {
    "mxfp4": _WORDS,
    "int4": _WORDS,
    "fp8": (jnp.dtype(jnp.float8_e4m3fn),),
    "int8": (jnp.dtype(jnp.int8),),
}
EXPONENT_DTYPES = jnp.dtype(jnp.uint8), jnp.dtype(jnp.float8_e8m0fnu)  # Of MXFP4's scales.
PACKED_RUN = 32  # Packed inputs come in runs of 16 bytes. Such a run is also MXFP4's block.
DEFAULT_ZERO = 8
LARGEST_ZERO = 128  # Either way. The kernels add 128 to it in bfloat16, which would round a larger.
NAN_EXPONENT = 255


def named(op: str, value: Any) -> Format:
    for name in VALUE_DTYPES:
        if isinstance(value, str) and value == name:
            return name
    got = repr(value) if isinstance(value, str | type | np.dtype) else type(value).__name__
    raise ValueError(f"{op}: format must be 'mxfp4', 'int4', 'fp8' or 'int8', got {got}")


def is_packed(format: Format) -> bool:
    return VALUE_DTYPES[format] == _WORDS


def per_word(format: Format, dtype: np.dtype) -> int:
    """The weights in one element of `values`."""
    return 2 * dtype.itemsize if is_packed(format) else 1


def _nibbles(words: jax.Array) -> jax.Array:
    count = 2 * words.dtype.itemsize
    wide = jnp.broadcast_to(words.astype(jnp.int32)[..., None], (*words.shape, count))
    codes = wide >> 4 * lax.broadcasted_iota(jnp.int32, wide.shape, words.ndim) & 15
    return codes.reshape(*words.shape[:-1], words.shape[-1] * count)


def _e2m1(codes: jax.Array) -> jax.Array:
    """From 1 up, the three low bits are float32's exponent and first digit, less a constant."""
    low = codes & 7
    normal = lax.bitcast_convert_type(low + 252 << 22, jnp.float32)
    magnitude = jnp.where(low < 2, low.astype(jnp.float32) / 2, normal)
    return jnp.where(codes < 8, magnitude, -magnitude)


def decode(format: Format, values: jax.Array, zeros: jax.Array | None) -> jax.Array:
    """The float32 numbers that the scales multiply. `zeros` has an element for each."""
    if not is_packed(format):
        return values.astype(jnp.float32)
    codes = _nibbles(values)
    if format == "mxfp4":
        return _e2m1(codes)
    if zeros is None:
        return codes.astype(jnp.float32) - DEFAULT_ZERO
    zeros = zeros.astype(jnp.float32)
    return codes.astype(jnp.float32) - jnp.where(
        abs(zeros) > LARGEST_ZERO, np.float32("nan"), zeros
    )


def power_of_two(exponents: jax.Array) -> jax.Array:
    """2^(e - 127) in float32, for e from 1 to 254."""
    return lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32)


def factors(format: Format, scales: jax.Array) -> jax.Array:
    """The scales as float32."""
    if format != "mxfp4":
        return scales.astype(jnp.float32)
    exponents = lax.bitcast_convert_type(scales, jnp.uint8)
    finite = jnp.where(exponents == 0, np.float32(2.0**-127), power_of_two(exponents))
    return jnp.where(exponents == NAN_EXPONENT, np.float32("nan"), finite)
