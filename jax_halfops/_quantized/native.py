"""Quantized matrices as operands of our custom calls, and their ragged product as one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_halfops._core import extension
from jax_halfops._core.arguments import may_be_empty
from jax_halfops._core.primitive import Site
from jax_halfops._quantized import formats, xla
from jax_halfops._quantized.matrices import Matrices, Quantized, encoding_of
from jax_halfops._ragged.layout import Kind, Spec
from jax_halfops._ragged.native import ALIGNED_WIDTH, COUNTER_BYTES, Kernel

TARGET = "jax_halfops_quantized_product_v1"

# As in csrc/quantized/coding.h.
_FORMATS = None, "fp8", "int8", "int4", "mxfp4"
_SHORTEST_BLOCK, _WHOLE_SIDE = 32, 2**30
_SCALE_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16
_ZERO_DTYPES = jnp.int32, jnp.int8, jnp.uint8


def takes(matrices: Quantized) -> bool:
    """Whether the kernels can read these in both directions."""
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in matrices.shape):
        return False
    (_, outputs, inputs), block = matrices.shape, encoding_of(matrices).inputs.size or _WHOLE_SIDE
    in_chunk = formats.PACKED_RUN if formats.is_packed(matrices.format) else 16
    return outputs % ALIGNED_WIDTH == 0 and inputs % in_chunk == 0 and block >= _SHORTEST_BLOCK


def coding(matrices: Matrices) -> np.ndarray:
    """The attribute that describes matrices of either kind."""
    if not isinstance(matrices, Quantized):
        return np.zeros(3, np.int32)
    format, *sides = encoding_of(matrices)
    shifts = ((side.size or _WHOLE_SIDE).bit_length() - 1 for side in sides)
    return np.array([_FORMATS.index(format), *shifts], np.int32)


def _cast(x: Any, dtypes: tuple[Any, ...]) -> jax.Array | None:
    """Through float32, so that a zero point that is too large saturates and stays too large."""
    return x if x is None or x.dtype in dtypes else jnp.asarray(x, jnp.float32).astype(dtypes[0])


def operands(matrices: Matrices) -> list[jax.Array | None]:
    if not isinstance(matrices, Quantized):
        return [matrices]
    dtypes = formats.EXPONENT_DTYPES if matrices.format == "mxfp4" else _SCALE_DTYPES
    return [matrices.values, _cast(matrices.scales, dtypes), _cast(matrices.zeros, _ZERO_DTYPES)]


def or_empty(x: jax.Array | None) -> jax.Array:
    """How a call gets an optional operand."""
    return jnp.zeros(0, jnp.float32) if x is None else x


def call(
    lhs: jax.Array,
    matrices: Quantized,
    sizes: jax.Array,
    local_groups: jax.Array,
    bias: jax.Array | None = None,
    *,
    spec: Spec,
    kernel: Kernel = Kernel.FASTEST,
) -> jax.Array:
    is_transposed = spec.kind == Kind.TRANSPOSED
    shape = lhs.shape[0], matrices.shape[1 if is_transposed else 2]
    types = [jax.ShapeDtypeStruct(*x) for x in [((COUNTER_BYTES,), np.uint8), (shape, spec.dtype)]]
    # With every group, the kernels do not read their numbers, so XLA need not make them.
    numbers = sizes if local_groups.shape == sizes.shape else local_groups
    return jax.ffi.ffi_call(TARGET, types)(
        *map(or_empty, (sizes, numbers, lhs, *operands(matrices), bias)),
        kernel=np.int32(kernel),
        transposed=is_transposed,
        coding=coding(matrices),
    )[1]


def product(
    lhs: jax.Array,
    matrices: Quantized,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: Spec,
    site: Site,
) -> jax.Array:
    """`Kind.TRANSPOSED` sums over the matrices' inputs, and `Kind.PLAIN` over their outputs."""
    has_kernel = TARGET in extension.TARGETS
    if not (has_kernel or site.allows_xla):
        raise RuntimeError(
            "ragged_dot: implementation='native' needs an NVIDIA GPU; use implementation=None"
        )
    has_types = lhs.dtype in (jnp.float16, jnp.bfloat16) and spec.dtype in (lhs.dtype, jnp.float32)
    if has_kernel and has_types and takes(matrices) and not may_be_empty(lhs.shape):
        return call(lhs, matrices, sizes, local_groups, *bias, spec=spec)
    return xla.product(lhs, matrices, sizes, local_groups, *bias, spec=spec, site=site)
