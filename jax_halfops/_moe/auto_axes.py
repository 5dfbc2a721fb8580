"""Divides a layer's tokens among Auto axes, on which XLA would gather them for our custom calls.

XLA chooses Auto shardings after lowering, and only a Python callback could ask for them. So the
tokens are divided among all the axes that they can be, in the mesh's order, and a batch that is
sharded along the first axes stays where it is. The rest of the program never sees that division:
XLA's propagation of shardings stops at the layer, and each result is sharded like an operand.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_halfops._core import lowering, propagation, sharding

# Even in an eager call, XLA must see both arrays in one program.
_sharded_like = jax.jit(propagation.sharded_like)


def mesh_of(*avals: Any) -> Any:
    meshes = (each.sharding.mesh for each in avals)
    return next((each for each in meshes if not each.empty), jax.sharding.get_abstract_mesh())


def lower(function: Callable[..., Any], ctx: Any, *operands: Any) -> Any:
    """With `in_shardings` alone, no type has a mesh. `function` then gets one of all devices."""
    mesh, devices = mesh_of(*ctx.avals_in), sharding.auto_devices(ctx)
    if mesh.empty and devices > 1:
        mesh = jax.sharding.AbstractMesh((devices,), ("devices",), (jax.sharding.AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh):
        return lowering.lower_ours(function, ctx, *operands)


def narrowed_alike(shards: Any, like: Any) -> Any:
    """Undoes `Split.summable`, but after the point where a shard that other devices share gets the
    sum of their gradients."""
    leaves, tree = jax.tree.flatten(like)
    varying = sharding.vary_alike(*jax.tree.leaves(shards))
    return tree.unflatten(x.astype(y.dtype) for x, y in zip(varying, leaves, strict=True))


def dividing(choices: jax.Array, operands: Any) -> sharding.Axes:
    leaves = jax.tree.leaves((choices, operands))
    if any(jax.export.is_symbolic_dim(size) or not size for x in leaves for size in x.shape):
        return ()
    mesh, axes = mesh_of(*map(jax.typeof, leaves)), ()
    for name in mesh.auto_axes:
        devices = math.prod(mesh.shape[each] for each in (*axes, name))
        if mesh.shape[name] > 1 and math.prod(choices.shape[:-1]) % devices == 0:
            axes += (name,)
    return axes


def flat(axes: sharding.Axes, x: jax.Array) -> jax.Array:
    """From `[..., width]` to `[tokens, width]`, for `run`."""
    return (propagation.barrier(x) if axes else x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def like(axes: sharding.Axes, result: jax.Array, x: jax.Array) -> jax.Array:
    """Gives a result of `run` the shape and the sharding of `x`."""
    result = result.reshape(x.shape)
    return _sharded_like(result, lax.stop_gradient(x)) if axes else result


def run(axes: sharding.Axes, function: Callable[..., Any], own: Any, shared: Any) -> Any:
    """`function(own, shared)` gives two such pytrees. Each device has a part of the first dimension
    of what is its own, and the devices' shared results are added."""
    if not axes:
        return function(own, shared)
    mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((own, shared))))
    split = sharding.Split(mesh, sharding.Labels([], []), {"tokens": axes})
    is_whole_mesh = not mesh.explicit_axes + mesh.manual_axes  # Then no sum needs widening.
    summable = shared if is_whole_mesh else jax.tree.map(split.summable, shared)

    def total(part: jax.Array) -> jax.Array:
        return lax.psum(part, axes) if is_whole_mesh else split.total(part, [])

    def on_shard(*shards: Any) -> Any:
        kept, parts = function(*narrowed_alike(shards, (own, shared)))
        return kept, jax.tree.map(total, parts)

    specs = jax.P(axes), jax.P()
    divided = jax.shard_map(
        on_shard, mesh=mesh, in_specs=specs, out_specs=specs, axis_names=set(mesh.auto_axes)
    )
    with jax.disable_jit(False):  # Only under `jit` does `shard_map` take a type's mesh.
        return jax.jit(divided)(own, summable)
