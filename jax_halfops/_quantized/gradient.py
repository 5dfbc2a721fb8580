"""The gradient of quantized matrices' scales, or of their fp8 values, in plain XLA.

It holds the float32 gradient of one matrix at a time. Few train these, so it is not made fast.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import sharding
from jax_halfops._core.dtypes import widened
from jax_halfops._core.primitive import Site
from jax_halfops._quantized import blocks, formats
from jax_halfops._quantized.layout import Operands, Spec
from jax_halfops._quantized.matrices import ARRAYS, decoded
from jax_halfops._ragged import layout, matmul, tiled

_TILE_ROWS = 512


def of_matrices(given: Operands, spec: Spec, site: Site) -> jax.Array:
    outputs, inputs, shape = given["outputs"], given["inputs"], spec.result_shape(given)
    if 0 in (*outputs.shape, *inputs.shape, *shape):
        return sharding.vary_alike(jnp.zeros(shape, spec.dtype), inputs)[0]
    m, matrices = inputs.shape[0], spec.matrices(given)
    wide = jnp.promote_types(widened(outputs.dtype), widened(inputs.dtype))
    bounds = layout.local_bounds(given["sizes"], given["local_groups"], m)
    x = matmul.Operands(outputs, inputs, bounds, None, spec.as_ragged._replace(dtype=wide), site)
    height = _TILE_ROWS if jax.export.is_symbolic_dim(m) else min(m, _TILE_ROWS)

    def of_weights(start: jax.Array, end: jax.Array) -> jax.Array:
        def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
            rows = start + tile * height + lax.iota(jnp.int32, height)
            taken = (tiled.take(each, rows) for each in (outputs, inputs))
            a, b = (jnp.where((rows < end)[:, None], y, jnp.zeros_like(y)) for y in taken)
            return total + x.multiply(a, b, is_final=False)

        tiles, zeros = (end - start + height - 1) // height, x.zeros(matrices.shape[1:], wide)
        return lax.fori_loop(jnp.zeros_like(tiles), tiles, add_tile, zeros)

    def of_group(group: tuple[jax.Array, jax.Array, dict[str, Any]]) -> jax.Array:
        start, end, own = group
        total = of_weights(start, end)
        if spec.result == "scales":
            one = spec.encoding.holding(**own, scales=jax.ShapeDtypeStruct(shape[1:], spec.dtype))
            total = blocks.reduce(jnp.sum, total * decoded(one), matrices.block)
        elif "scales" in own:
            factors = formats.factors(matrices.format, own["scales"])
            total *= blocks.spread(factors, matrices.block, total.shape)
        return jnp.where(start < end, total, 0).astype(spec.dtype)  # An unused one may hold NaN.

    arrays = {name: given[name] for name in ARRAYS if name in given}
    with jax.named_scope("quantized_weight_gradient"):
        return lax.map(of_group, (bounds[:-1], bounds[1:], arrays))
