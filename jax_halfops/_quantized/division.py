"""Where matrices of either kind divide among devices. Quantized ones part between blocks."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jax_halfops._core import sharding
from jax_halfops._quantized import formats
from jax_halfops._quantized.matrices import Matrices, Quantized, encoding_of


def devices(mesh: Any, axes: str | sharding.Axes | None) -> int:
    return math.prod(mesh.shape[x] for x in ([axes] if isinstance(axes, str) else axes or ()))


def divides(matrices: Matrices, axis: int, parts: int) -> bool:
    """Whether they can be cut into equal parts along the last axis, or the last but one."""
    if not isinstance(matrices, Quantized):
        return True
    (format, outputs, inputs), length = encoding_of(matrices), matrices.shape[axis]
    if axis % matrices.ndim == matrices.ndim - 2:
        return outputs.divides(length, parts)
    run = formats.PACKED_RUN if formats.is_packed(format) else 1
    return inputs.divides(length, parts) and length % (parts * run) == 0


def labels(matrices: Matrices, dimensions: sharding.Dimensions) -> list[list[Hashable | None]]:
    """Those of each array, from those of the matrices. Every part needs a whole side's scale."""
    if not isinstance(matrices, Quantized):
        return [list(dimensions)]
    sides = zip(dimensions[-2:], encoding_of(matrices)[1:], strict=True)
    of_scales = [*dimensions[:-2], *(label if x.size else None for label, x in sides)]
    of_values = [*dimensions, *[None] * (matrices.values.ndim - matrices.ndim)]
    return [of_values, *(of_scales for x in (matrices.scales, matrices.zeros) if x is not None)]


def shardings_like(matrices: Quantized, wanted: jax.NamedSharding) -> Any:
    """One for each array. A side that cannot be divided as `wanted` stays whole."""
    entries = list(sharding.partitions(wanted.spec))
    for axis in (-2, -1):
        if not divides(matrices, axis, devices(wanted.mesh, entries[axis])):
            entries[axis] = None
    each = (wanted.update(spec=jax.P(*x)) for x in labels(matrices, entries))
    return jax.tree.structure(matrices).unflatten(each)


def halves(x: Any, axis: int) -> list[Any]:
    """Splits matrices or biases along their outputs, which are gathered first."""

    def split(array: jax.Array) -> list[jax.Array]:
        given = jax.typeof(array).sharding
        kept = (None if i == axis else e for i, e in enumerate(sharding.partitions(given.spec)))
        if array.shape[axis] == 1:  # The scale of a whole side.
            return [array, array]
        is_sharded = sharding.is_sharded(jax.typeof(array))
        whole = jax.reshard(array, given.update(spec=jax.P(*kept))) if is_sharded else array
        return jnp.split(whole, 2, axis)

    leaves, tree = jax.tree.flatten(x)
    pairs = list(map(split, leaves))
    return [tree.unflatten(pair[i] for pair in pairs) for i in range(2)]
