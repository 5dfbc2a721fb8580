"""Chooses between reading int8 or fp8 matrices as they are, and casting them to the rows' dtype."""

import jax
import jax.numpy as jnp

from jax_halfops._core.arguments import Implementation, estimate, may_be_empty
from jax_halfops._quantized import native as quantized
from jax_halfops._quantized.matrices import Matrices, unscaled
from jax_halfops._ragged import cost
from jax_halfops._ragged.layout import Kind, Spec

DTYPES = jnp.int8, jnp.float8_e4m3fn
# The cast costs memory. Above _FEW_WEIGHTS it must be _LARGE_GAIN times faster, and above
# _MOST_WEIGHTS it is made only for matrices that the kernels cannot read.
_FEW_WEIGHTS, _LARGE_GAIN, _MOST_WEIGHTS = 2 << 20, 1.25, 32 << 20


def _casting_is_faster(lhs: jax.Array, rhs: jax.Array, kind: Kind) -> bool:
    if may_be_empty(lhs.shape, rhs.shape) or not quantized.takes(unscaled(rhs)):
        return True
    read = cost.Workload.of(lhs, rhs, rhs.shape[0], Spec(kind, lhs.dtype))
    weights, cast = estimate(rhs.size), read._replace(itemsizes=(2, 2, 2))
    cast_us = read.passes_us(1, 3 * weights) + cost.kernel_us(cast)
    gain = cost.unpacking_us(read) / cast_us
    return weights <= _MOST_WEIGHTS and gain > (1 if weights <= _FEW_WEIGHTS else _LARGE_GAIN)


def operand(lhs: jax.Array, rhs: jax.Array, kind: Kind, implementation: Implementation) -> Matrices:
    """`rhs` as the product with half rows should get it."""
    is_symbolic = any(map(jax.export.is_symbolic_dim, rhs.shape[1:]))
    if is_symbolic or (implementation is None and _casting_is_faster(lhs, rhs, kind)):
        return rhs.astype(lhs.dtype)
    return unscaled(rhs)
