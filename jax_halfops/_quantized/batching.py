"""A batch of products with quantized matrices as one, as in `_ragged.batching`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import sharding
from jax_halfops._experts.layout import Role
from jax_halfops._experts.primitive import move
from jax_halfops._quantized.layout import PER_MATRIX, Operands, Spec
from jax_halfops._ragged.batching import sorted_by_group

Bind = Callable[[Operands, Spec, Any], jax.Array]


def _as_one(bind: Bind, x: Operands, shared: Sequence[str], spec: Spec, implementation: Any) -> Any:
    """Each operand has a leading batch axis, unless it is `shared`."""
    x = dict(zip(x, sharding.vary_alike(*x.values()), strict=True))
    (batch, m, _), groups = x[spec.rows].shape, x["local_groups"].shape[1]
    member = {
        name: jax.ShapeDtypeStruct(each.shape[name not in shared :], each.dtype)
        for name, each in x.items()
    }
    shape = batch, *spec.result_shape(member)
    if 0 in (batch, m, groups):
        return jnp.zeros_like(x[spec.rows], spec.dtype, shape=shape)
    places, sizes = sorted_by_group(x["sizes"], x["local_groups"], m, not shared, implementation)
    params = {"batch_rank": 0, "implementation": implementation}
    x |= {"sizes": sizes, "local_groups": lax.iota(jnp.int32, sizes.size)}
    for name, each in x.items():
        if name in ("inputs", "outputs"):
            x[name] = move(places, {Role.TOKENS: each}, Role.ROWS, **params)
        elif name in PER_MATRIX and not shared:
            x[name] = each.reshape(sizes.size, *each.shape[2:])
    result = bind(x, spec, implementation)
    if not spec.gives_rows:
        return result.reshape(shape)
    return move(places, {Role.ROWS: result}, Role.TOKENS, **params)


def batch(
    bind: Bind,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    names: Sequence[str],
    spec: Spec,
    implementation: Any,
) -> tuple[jax.Array, int]:
    """On Explicit axes, each device takes its members whole."""
    given = dict(zip(names, operands, strict=True))
    mapped = [name for name, dim in zip(names, dims, strict=True) if dim is not None]
    x = dict(zip(names, sharding.stacked(operands, dims), strict=True))
    shares_matrices = spec.gives_rows and set(mapped).isdisjoint(PER_MATRIX)
    shared = [name for name in PER_MATRIX if name in x and shares_matrices]
    x |= {name: given[name] for name in shared}
    avals = list(map(jax.typeof, x.values()))
    if not sharding.is_sharded(*avals):
        if shared or "values" in mapped:
            return _as_one(bind, x, shared, spec, implementation), 0
        # As one product, every member would need a copy of the values.
        own = {name: x[name] for name in mapped}
        return lax.map(lambda each: bind(given | each, spec, implementation), own), 0
    labels = [[None if name in shared else "batch", *[None] * (x[name].ndim - 1)] for name in names]
    result = ["batch", *[None] * (3 - spec.gives_rows)]
    split = sharding.split(sharding.Labels(labels, [result]), *avals)

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        pairs = zip(names, sharding.vary_alike(*shards), strict=True)
        narrowed = {name: shard.astype(x[name].dtype) for name, shard in pairs}
        return [_as_one(bind, narrowed, shared, spec, implementation)]

    # The gradient of what is shared is a sum across devices.
    wide = (split.summable(x[name]) if name in shared else x[name] for name in names)
    with jax.disable_jit(False):  # Only under `jit` does `shard_map` take a type's mesh.
        return jax.jit(functools.partial(split.run, on_shard))(*wide)[0], 0
