"""A ragged product with quantized matrices in plain XLA.

It is `_ragged.tiled`'s method, and each step unpacks only the matrices of its own tiles. A matrix
that is too large for a step is unpacked in slices of its outputs.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core.arguments import estimate
from jax_halfops._core.extension import GPU_PLATFORMS
from jax_halfops._core.primitive import Site
from jax_halfops._quantized.blocks import Blocking
from jax_halfops._quantized.matrices import Quantized, encoding_of, unpacked
from jax_halfops._ragged import cost, layout, tiled, xla
from jax_halfops._ragged.layout import Kind, Spec
from jax_halfops._ragged.matmul import Operands

# A step's scratch. Larger steps take fewer launches, but a server that decodes has little to spare.
_STEP_BYTES, _DECODING_STEP_BYTES = 128 << 20, 12 << 20
_MOST_DECODING_ROWS = 2048
_SLICE_MULTIPLE = 8  # Keeps the slices' products aligned.


def _gathered(x: jax.Array, *indices: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize >= 4:
        return x.at[indices].get(mode="clip")
    # XLA's CPU would widen all of a narrow float array to gather from it. Without the barrier, it
    # would move the view as integers out of the loop, and make it a copy.
    x, indices = lax.optimization_barrier((x, indices))
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(bits.at[indices].get(mode="clip"), x.dtype)


def _taken(matrices: Quantized, groups: jax.Array, outputs: jax.Array) -> Quantized:
    """These outputs of these matrices, each with scales of its own."""

    def take(x: jax.Array | None, block: int) -> jax.Array | None:
        return x if x is None else _gathered(x, groups[:, None], outputs[None] // block)

    per_block = (take(x, matrices.block.outputs) for x in (matrices.scales, matrices.zeros))
    by_rows = encoding_of(matrices)._replace(outputs=Blocking(1, 1))
    return by_rows.holding(take(matrices.values, 1), *per_block)


def _multiply(
    x: Operands, rows: jax.Array, matrices: Quantized, groups: jax.Array, slices: int
) -> jax.Array:
    """Tiles of rows by the matrices of their groups."""
    outputs = matrices.shape[1]
    if slices == 1:
        taken = jax.tree.map(lambda each: _gathered(each, groups), matrices)
        return x.multiply(rows, unpacked(taken, rows.dtype))
    length = math.ceil(outputs / slices / _SLICE_MULTIPLE) * _SLICE_MULTIPLE
    slices = math.ceil(outputs / length)

    def weights(index: jax.Array) -> jax.Array:
        own = index * length + lax.iota(jnp.int32, length)
        whole = unpacked(_taken(matrices, groups, own), rows.dtype)
        return jnp.where((own < outputs)[None, :, None], whole, jnp.zeros_like(whole))

    indices = lax.iota(jnp.int32, slices)
    if x.spec.kind == Kind.TRANSPOSED:
        parts = lax.map(lambda index: x.multiply(rows, weights(index)), indices)
        return jnp.moveaxis(parts, 0, 2).reshape(*rows.shape[:2], slices * length)[..., :outputs]
    padded = jnp.pad(rows, [(0, 0), (0, 0), (0, slices * length - outputs)])

    def part(index: jax.Array) -> jax.Array:
        terms = lax.dynamic_slice_in_dim(padded, index * length, length, 2)
        return x.multiply(terms, weights(index), is_final=False)

    wide = jax.eval_shape(part, indices[0])
    zeros = x.zeros(wide.shape, wide.dtype)
    return lax.scan(lambda total, index: (total + part(index), None), zeros, indices)[0]


def product(
    lhs: jax.Array,
    matrices: Quantized,
    sizes: jax.Array,
    local_groups: jax.Array,
    bias: jax.Array | None = None,
    *,
    spec: Spec,
    site: Site,
) -> jax.Array:
    (m, _), (groups, outputs, inputs) = lhs.shape, matrices.shape
    like = jnp.zeros(matrices.shape, lhs.dtype)  # Only its type is used.
    if 0 in (m, *matrices.shape):
        return xla.product(lhs, like, sizes, local_groups, bias, spec=spec, site=site)
    x = Operands(lhs, like, layout.local_bounds(sizes, local_groups, m), bias, spec, site)
    workload = cost.Workload.of(lhs, like, groups, spec, site.platform in GPU_PLATFORMS)
    height = cost.tile_height(workload)
    room = _DECODING_STEP_BYTES if estimate(m) <= _MOST_DECODING_ROWS else _STEP_BYTES
    matrix_bytes = x.common_dtype.itemsize * outputs * inputs
    slices = math.ceil(matrix_bytes / room)
    tile_bytes = matrix_bytes + 4 * height * (outputs + inputs)
    at_once = tiled.tiles_at_once(x, height, room // tile_bytes, workload)

    def fill_rows(result: jax.Array, tiles: tiled.Tiles) -> jax.Array:
        total = _multiply(x, tiled.take(lhs, tiles.rows), matrices, tiles.groups, slices)
        return tiled.put(result, tiles.rows, tiles.is_real, x.finish(total, tiles.groups[:, None]))

    result = x.zeros(spec.result_shape(lhs, like, local_groups), spec.dtype)
    with jax.named_scope("quantized_ragged_dot"):
        return tiled.over_tiles(x, height, at_once, fill_rows, result)
