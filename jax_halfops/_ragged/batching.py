"""A batch of ragged products as one, whose rows are those of the batch sorted by group.

Members that share their weights then read them once, and their gradient needs no copy for each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import arguments, dtypes, sharding
from jax_halfops._experts.layout import Role
from jax_halfops._experts.primitive import move, order
from jax_halfops._ragged.bias import spread
from jax_halfops._ragged.layout import LONGEST_SIDE, Kind, Spec, local_bounds, running_total

Product = Callable[..., jax.Array]


def _groups_of_rows(bounds: jax.Array, m: Any) -> jax.Array:
    """Counted from the first local group. Rows in none of those get -1."""
    starts = jnp.zeros_like(bounds, shape=m).at[bounds].add(1, mode="drop")
    groups = jnp.cumsum(starts, dtype=jnp.int32) - 1
    return jnp.where(groups < jnp.asarray(bounds.size - 1, jnp.int32), groups, -1)


def _places_in_order(bounds: jax.Array, m: Any) -> jax.Array:
    """The places that `order` would give if members share no group. Their rows are then already
    sorted, so the used ones close up and the unused ones go to the end."""
    start, used = bounds[:, :1], bounds[:, -1:] - bounds[:, :1]
    totals = running_total(used[:, 0])[:, None]
    rows = lax.iota(jnp.int32, m)[None]
    used_before = totals - used + jnp.clip(rows - start, 0, used)
    all_before = lax.iota(jnp.int32, bounds.shape[0] * m).reshape(used_before.shape)
    is_used = (rows >= start) & (rows - start < used)
    return jnp.where(is_used, used_before, ~(all_before - used_before + totals[-1:]))[..., None]


def sorted_by_group(
    sizes: jax.Array, local_groups: jax.Array, m: Any, are_apart: bool, implementation: Any
) -> tuple[jax.Array, jax.Array]:
    """The places of a batch's rows, and the sizes of its groups. If the members `are_apart`, each
    has groups of its own."""
    batch, groups = local_groups.shape
    if arguments.estimate(batch * m) > LONGEST_SIDE:
        raise ValueError(f"ragged_dot: vmap makes {batch * m} rows, over 2^30; use lax.map")
    bounds = jax.vmap(functools.partial(local_bounds, m=m))(sizes, local_groups)
    sizes = jnp.diff(bounds)  # The XLA form of `order` would count them with contended atomics.
    if are_apart:
        return _places_in_order(bounds, m), sizes.ravel()
    chosen = jax.vmap(functools.partial(_groups_of_rows, m=m))(bounds)[..., None]
    places, *_ = order(chosen, experts=groups, batch_rank=0, implementation=implementation)
    return places, sizes.sum(0, jnp.int32)


def as_one(product: Product, *operands: jax.Array, spec: Spec, implementation: Any) -> jax.Array:
    """Each operand has a leading batch axis, except weights and biases that are shared."""
    lhs, rhs, sizes, local_groups, *bias = sharding.vary_alike(*operands)
    (batch, m, k), groups = lhs.shape, local_groups.shape[1]
    is_gradient, n = (
        spec.kind == Kind.WEIGHT_GRADIENT,
        rhs.shape[-2 if spec.kind == Kind.TRANSPOSED else -1],
    )
    shape = (batch, groups, k, n) if is_gradient else (batch, m, n)
    if 0 in (batch, m, groups):
        return jnp.zeros_like(lhs, spec.dtype, shape=shape)
    are_apart = is_gradient or rhs.ndim == 4
    places, sizes = sorted_by_group(sizes, local_groups, m, are_apart, implementation)
    groups, params = sizes.size, {"batch_rank": 0, "implementation": implementation}
    lhs = move(places, {Role.TOKENS: lhs}, Role.ROWS, **params)
    if is_gradient:
        rhs = move(places, {Role.TOKENS: rhs}, Role.ROWS, **params)
    else:
        rhs, bias = rhs.reshape(groups, *rhs.shape[-2:]), [x.reshape(groups, n) for x in bias]
    local_groups = lax.iota(jnp.int32, groups)
    result = product(lhs, rhs, sizes, local_groups, *bias, spec=spec, implementation=implementation)
    if is_gradient:
        return result.reshape(shape)
    return move(places, {Role.ROWS: result}, Role.TOKENS, **params)


def _with_own_biases(
    product: Product, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> jax.Array:
    """Members that share their matrices but not their biases. Those are added apart, unrounded."""
    spec, implementation = params["spec"], params["implementation"]
    wide = spec._replace(dtype=dtypes.widened(spec.dtype))

    def member(lhs: jax.Array, rhs: jax.Array, *rest: jax.Array) -> jax.Array:
        *groups, bias = rest
        total = product(lhs, rhs, *groups, spec=wide, implementation=implementation)
        total += spread(product, bias, total, *groups, spec=wide, implementation=implementation)
        return total.astype(spec.dtype)

    return jax.vmap(member, tuple(dims))(*operands)


def batch(
    product: Product,
    of_members: Product,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[jax.Array, int]:
    """`of_members` takes operands as `as_one` does. On Explicit axes, each device takes its members
    whole."""
    is_gradient = params["spec"].kind == Kind.WEIGHT_GRADIENT
    shares_weights = dims[1] is None and not is_gradient
    if shares_weights and any(dim is not None for dim in dims[4:]):
        return _with_own_biases(product, operands, dims, **params), 0
    stacked = sharding.stacked(operands, dims)
    labels = [["batch", *[None] * (x.ndim - 1)] for x in stacked]
    for i in [1, *range(4, len(operands))] * shares_weights:
        stacked[i], labels[i] = operands[i], [None] * operands[i].ndim
    whole = functools.partial(of_members, **params)
    avals = list(map(jax.typeof, stacked))
    if not sharding.is_sharded(*avals):
        return whole(*stacked), 0
    split = sharding.split(
        sharding.Labels(labels, [["batch", *[None] * (2 + is_gradient)]]), *avals
    )

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        lhs, rhs, *groups = sharding.vary_alike(*shards)
        return [whole(lhs, rhs.astype(avals[1].dtype), *groups)]

    stacked[1] = split.summable(stacked[1])  # The gradient of shared weights is such a sum.
    with jax.disable_jit(False):  # Only under `jit` does `shard_map` take a type's mesh.
        return jax.jit(functools.partial(split.run, on_shard))(*stacked)[0], 0
