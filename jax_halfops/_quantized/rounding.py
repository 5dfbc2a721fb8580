"""`quantize`: rounds plain weights to the nearest ones of a format."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_halfops._core import arguments, sharding
from jax_halfops._core.arguments import describe
from jax_halfops._quantized import blocks, division, formats
from jax_halfops._quantized.blocks import Block
from jax_halfops._quantized.formats import PACKED_RUN, Format
from jax_halfops._quantized.matrices import Quantized

_OP = "quantize"
_LARGEST = {"int8": 127, "fp8": 448, "int4": 7}
_GROUP = 128
_E2M1_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0
_E2M1_LARGEST_EXPONENT = 2


def quantize(w: ArrayLike, format: Format, *, group: int | None = None) -> Quantized:
    """Rounds matrices to the nearest weights of a format.

    "mxfp4" follows the OCP specification. The others are symmetric: a block's float32 scale is its
    largest magnitude over 127, 448 or 7. A block that holds a NaN or an infinity becomes NaN.

    Args:
      w: floats, `[..., outputs, inputs]`.
      format: "int8" with a scale for each row, "fp8" in blocks of 128 x 128, "int4" in groups of
        128 inputs, or "mxfp4" in groups of 32. The last two need a multiple of 32 inputs.
      group: the inputs to a block, in place of those: a power of two, or the length of a row.

    >>> q = ho.quantize(jnp.array([[127.0, -3.2], [0.0, 0.0]]), "int8")
    >>> q.values.tolist(), q.scales.tolist()
    ([[127, -3], [0, 0]], [[1.0], [0.0]])
    """
    format, w = formats.named(_OP, format), arguments.array(_OP, "w", w)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(
            f"{_OP}: w must be floats, got {describe(w)}; cast it, or pass values that are already "
            "quantized to ho.Quantized"
        )
    if w.ndim < 2 or any(map(jax.export.is_symbolic_dim, w.shape[-2:])):
        raise ValueError(
            f"{_OP}: w must be [...,outputs,inputs] with fixed sides, got {describe(w)}; reshape it"
        )
    if formats.is_packed(format) and w.shape[-1] % PACKED_RUN:
        raise ValueError(
            f"{_OP}: {format} needs a multiple of {PACKED_RUN} inputs, but w is {describe(w)}; pad "
            "its last axis, or quantize w.mT if it is [...,inputs,outputs]"
        )
    return _quantize(w, format, _block(format, group, *w.shape[-2:]))


def _block(format: Format, group: Any, outputs: int, inputs: int) -> Block:
    if group is None:
        group = {"int8": inputs, "mxfp4": PACKED_RUN}.get(format, _GROUP)
    group = arguments.integer(_OP, "group", group)
    if format == "mxfp4" and group != PACKED_RUN:
        raise ValueError(f"{_OP}: mxfp4 has groups of {PACKED_RUN}, got {group}; leave group out")
    if group != inputs and (group < 1 or group.bit_count() > 1):
        raise ValueError(
            f"{_OP}: group must be a power of two, or {inputs} for the whole row, got {group}"
        )
    height = _GROUP if format == "fp8" else 1
    return Block(max(min(height, outputs), 1), max(min(group, inputs), 1))


def _packed(codes: jax.Array) -> jax.Array:
    pairs = codes.astype(jnp.uint8).reshape(*codes.shape[:-1], codes.shape[-1] // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def _to_mxfp4(w: jax.Array, largest: jax.Array, block: Block) -> tuple[jax.Array, jax.Array]:
    exponents = lax.bitcast_convert_type(largest, jnp.int32) >> 23 & 255
    scales = jnp.maximum(exponents - _E2M1_LARGEST_EXPONENT, 0)
    size = jnp.abs(w) * blocks.spread(formats.power_of_two(254 - scales), block, w.shape)
    codes = 8 * jnp.signbit(w).astype(jnp.int32)
    for below, midpoint in enumerate(_E2M1_MIDPOINTS):  # A tie goes to the even code.
        codes += (size >= midpoint if below % 2 else size > midpoint).astype(jnp.int32)
    scales = jnp.where(jnp.isfinite(largest), scales, formats.NAN_EXPONENT)
    return _packed(codes), scales.astype(jnp.uint8)


def _rounded(w: jax.Array, format: Format, block: Block) -> Quantized:
    w = w.astype(jnp.float32)
    # XLA's maximum may drop a NaN on the CPU.
    largest = blocks.reduce(jnp.max, jnp.where(jnp.isnan(w), np.inf, jnp.abs(w)), block)
    if format == "mxfp4":
        return Quantized(*_to_mxfp4(w, largest, block), format)
    limit = np.float32(_LARGEST[format])
    # XLA would multiply by a constant's rounded reciprocal.
    scales = jnp.where(jnp.isfinite(largest), largest / lax.optimization_barrier(limit), np.nan)
    divisors = blocks.spread(jnp.where(scales > 0, scales, 1), block, w.shape)
    ratios = jnp.clip(w / divisors, -limit, limit)
    if format == "fp8":
        return Quantized(ratios.astype(jnp.float8_e4m3fn), scales, format)
    whole = jnp.round(ratios).astype(jnp.int8)
    values = whole if format == "int8" else _packed(whole + formats.DEFAULT_ZERO)
    return Quantized(values, scales, format)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _quantize(w: jax.Array, format: Format, block: Block) -> Quantized:
    rounded, aval = functools.partial(_rounded, format=format, block=block), jax.typeof(w)
    if not sharding.is_sharded(aval):
        return rounded(w)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        types = jax.eval_shape(rounded, jax.ShapeDtypeStruct(w.shape, w.dtype))
    return sharding.left_to_xla(rounded, division.shardings_like(types, aval.sharding), w)
