"""A ragged product with quantized matrices as our custom call."""

import jax

from jax_halfops._core.primitive import Site
from jax_halfops._quantized import xla
from jax_halfops._quantized.matrices import Quantized
from jax_halfops._ragged.layout import Spec


def product(
    lhs: jax.Array,
    matrices: Quantized,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: Spec,
    site: Site,
) -> jax.Array:
    """`Kind.TRANSPOSED` sums over the matrices' inputs, and `Kind.PLAIN` over their outputs.

    `matrices.scales` is None for a plain int8 or fp8 array. `lhs` may be any float type, since the
    cotangent of a float32 result is float32, and any size may be zero.
    """
    return xla.product(lhs, matrices, sizes, local_groups, *bias, spec=spec, site=site)
