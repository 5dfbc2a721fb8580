"""The whole layer as one primitive, so that `vmap` can make one layer of a batch of tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_halfops._core import sharding
from jax_halfops._core.primitive import expose_to_checkify, jvp_through
from jax_halfops._moe import auto_axes, orientation
from jax_halfops._moe.layout import Operands, Spec
from jax_halfops._moe.sharded import across_devices


def whole_layer(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    leaves, tree = jax.tree.flatten((choices, given))
    leaves = sharding.vary_alike(*leaves)
    if not spec.activation.is_named:
        return _run(*leaves, spec=spec, tree=tree, has_tangents=True)
    return expose_to_checkify(_moe_p.bind(*leaves, spec=spec, tree=tree))


def _run(*leaves: jax.Array, spec: Spec, tree: Any, has_tangents: bool = False) -> jax.Array:
    choices, given = tree.unflatten(leaves)
    return across_devices(spec, choices, given, has_tangents)


def _abstract_eval(*avals: Any, **_: Any) -> Any:
    x, mesh = avals[1], auto_axes.mesh_of(*avals)
    return x.update(weak_type=False, sharding=jax.NamedSharding(mesh, x.sharding.spec))


def _batch(_axis: Any, leaves: Any, dims: Any, *, spec: Spec, tree: Any) -> Any:
    if all(dim is None for dim in dims):
        return _moe_p.bind(*leaves, spec=spec, tree=tree), None
    _, given = tree.unflatten(leaves)
    own = len(leaves) - len(jax.tree.leaves(given.experts))  # The arrays of the tokens come first.
    if any(dim is not None for dim in dims[own:]):
        return jax.vmap(functools.partial(_run, spec=spec, tree=tree), tuple(dims))(*leaves), 0
    stacked = sharding.stacked(leaves[:own], dims[:own])
    if dims[1] is None:  # The result is sharded like `x`, so that gets the batch's sharding.
        first = next(x for x, dim in zip(stacked, dims, strict=False) if dim is not None)
        mapped, kept = (jax.typeof(x).sharding for x in (first, stacked[1]))
        wanted = jax.P(sharding.partitions(mapped.spec)[0], *sharding.partitions(kept.spec)[1:])
        aval = jax.typeof(stacked[1]).update(sharding=mapped.update(spec=wanted))
        stacked[1] = sharding.broadcast_like(jnp.asarray(leaves[1])[None], aval)
    return _moe_p.bind(*stacked, *leaves[own:], spec=spec, tree=tree), 0


def _lower(ctx: Any, *operands: Any, spec: Spec, tree: Any) -> Any:
    swaps = orientation.find(ctx, tree.unflatten(ctx.avals_in)[1])

    def as_stored(*leaves: jax.Array) -> jax.Array:
        choices, given = tree.unflatten(leaves)
        return across_devices(swaps.spec(spec), choices, swaps.apply(given), has_tangents=False)

    return auto_axes.lower(as_stored, ctx, *operands)


_moe_p = Primitive("halfops_moe")
_moe_p.def_impl(_run)
_moe_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[_moe_p] = _batch
ad.primitive_jvps[_moe_p] = functools.partial(jvp_through, _run, has_tangents=True)
mlir.register_lowering(_moe_p, _lower)
