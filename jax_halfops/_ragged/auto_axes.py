"""Divides a ragged product's rows among Auto axes, on which XLA would gather them.

XLA chooses Auto shardings after lowering, so the rows are divided among all the axes that they can
be, in the mesh's order, and every device gets all the matrices.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_halfops._core import propagation, sharding
from jax_halfops._core.sharding import Axes
from jax_halfops._ragged.layout import bounds


def mesh_of(ctx: mlir.LoweringRuleContext) -> AbstractMesh | None:
    """The call's one mesh, if we can make a `shard_map` over its Auto axes and leave no others."""
    avals, context = list[Any](ctx.avals_in), ctx.module_context.axis_context
    each = (jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in avals))
    meshes = {mesh for mesh in each if not mesh.empty}
    # Inside a `shard_map`, JAX cannot fill in symbolic sizes and XLA crashes on empty ones.
    has_sizes = all(not jax.export.is_symbolic_dim(n) and n for x in avals for n in x.shape)
    if len(meshes) != 1 or not has_sizes or not propagation.can_stop():
        return None
    (mesh,) = meshes
    total = context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else context.num_devices
    is_free = devices(mesh, mesh.auto_axes) == sharding.auto_devices(ctx) > 1
    return mesh if is_free and mesh.size == total and not mesh.explicit_axes else None


def devices(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def dividing(mesh: AbstractMesh, rows: int) -> Axes:
    axes: Axes = ()
    for name in mesh.auto_axes:
        if mesh.shape[name] > 1 and rows % devices(mesh, (*axes, name)) == 0:
            axes += (name,)
    return axes


def by_rows(
    mesh: AbstractMesh,
    axes: Axes,
    product: Callable[..., jax.Array],
    operands: Sequence[jax.Array],
    *,
    rows: Collection[int],
    sizes: int,
    groups: int = 1,
) -> jax.Array:
    """Calls `product` on each device's rows. `rows` and `sizes` say which operands those are.

    With rows in two operands it is the weight gradient of so many `groups`, whose parts are added.
    The sums are scattered along the groups, since XLA would copy the parts to scatter them along
    any other dimension.
    """
    own, parts, m = jax.P(axes or None), devices(mesh, axes), len(operands[min(rows)])
    is_divided = len(rows) == 1 or groups % parts == 0
    given = list(map(propagation.barrier, operands))

    def on_shard(top: jax.Array, *given: jax.Array) -> jax.Array:
        top, *shards = sharding.vary_alike(top, *given)
        if axes:
            shards[sizes] = jnp.diff(jnp.clip(bounds(shards[sizes], m) - top[0], 0, m // parts))
        part = product(*shards)
        if not axes or len(rows) == 1:
            return part
        return lax.psum_scatter(part, axes, tiled=True) if is_divided else lax.psum(part, axes)

    divided = jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=(own, *(own if i in rows else jax.P() for i in range(len(operands)))),
        out_specs=own if is_divided else jax.P(),
        axis_names=set(mesh.auto_axes),
    )
    # Each device's first row. XLA has no `axis_index` in a nested `shard_map`.
    return divided(jnp.arange(0, m, m // parts, jnp.int32), *given)


def like_rows(result: jax.Array, rows: jax.Array) -> jax.Array:
    """Shards the rows of a result of `by_rows` like those of its operand."""
    column = (rows == rows).any(1, keepdims=True).astype(result.dtype)  # XLA never computes it.
    return propagation.sharded_like(result, jnp.broadcast_to(column, result.shape))
