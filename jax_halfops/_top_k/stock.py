"""JAX's own selections and sorts, as our top_k where that is faster.

Each function takes the context and parameters of a lowering rule. It gives a function of the
operands, or None for a call that we leave to JAX.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import arguments, sharding
from jax_halfops._top_k import api, native, xla

Replacement = Callable[..., Any] | None

# XLA sorts rows up to this length by a network, and longer ones by CUB's radix sort if it can.
_SHORT_ROW = 1024
_PAIR = 2  # XLA orders a row this short by one fused comparison.


def _is_served(x: Any, k: Any, axis: int) -> bool:
    n = x.shape[axis]
    if jax.export.is_symbolic_dim(n) or jax.export.is_symbolic_dim(k):
        return False
    is_real = any(jnp.issubdtype(x.dtype, each) for each in (jnp.floating, jnp.integer, bool))
    return is_real and native.takes(x.dtype) and k > 0 and n < 2**31


def _stays_on_its_devices(ctx: Any, axis: int) -> bool:
    """Auto axes may shard a row, which XLA would then gather for us but not for its own sort."""
    whole_rows = not any(sharding.partitions(x.sharding.spec)[axis] for x in ctx.avals_in)
    return whole_rows and sharding.auto_devices(ctx) == 1


def _size(x: Any) -> int:
    return math.prod(map(arguments.estimate, x.shape))


def _selection_is_faster(x: Any, k: int, axis: int, is_approximate: bool) -> bool:
    n = x.shape[axis]
    # For an approximate call, XLA has a reduction for k = 1, and a single launch for short rows.
    if n <= _PAIR or (is_approximate and (k == 1 or (n <= 64 and _size(x) < 2**16))):
        return False
    if n <= _SHORT_ROW or k <= n // 16:
        return True
    is_one_long_row = x.dtype == jnp.float32 and _size(x) == n > 2**16
    return jnp.issubdtype(x.dtype, jnp.floating) and not is_one_long_row  # CUB takes the others.


def _sort_is_faster(keys: Any, axis: int, payloads: Sequence[Any]) -> bool:
    n, size = keys.shape[axis], _size(keys)
    if n <= _PAIR or size < 2**17:
        return False
    if n <= _SHORT_ROW or len(payloads) > 1:  # CUB takes one payload at most.
        return True
    if size == n:  # CUB gives a single row the whole GPU, and each of several rows one block.
        return False
    if payloads and keys.dtype in arguments.NATIVE_DTYPES:  # XLA widens such keys, or has no CUB.
        return True
    return keys.dtype.itemsize > 1 and (size <= 16 * n or n <= 4096)


def any_top_k(ctx: Any, *, k: Any, axis: int, **_: Any) -> Replacement:
    ours = functools.partial(api.top_k, k=k, axis=axis)
    return ours if _is_served(ctx.avals_in[0], k, axis) else None


def top_k(ctx: Any, *, k: Any, axis: int, is_approximate: bool = False, **_: Any) -> Replacement:
    ours = any_top_k(ctx, k=k, axis=axis)
    return ours if ours and _selection_is_faster(ctx.avals_in[0], k, axis, is_approximate) else None


def approx_top_k(ctx: Any, *, k: Any, is_max_k: bool, **params: Any) -> Replacement:
    axis = params["reduction_dimension"]
    ours = params["aggregate_to_topk"] and top_k(ctx, k=k, axis=axis, is_approximate=True)
    if not (ours and _stays_on_its_devices(ctx, axis)):
        return None
    return functools.partial(ours, largest=is_max_k)


def _may_count(x: Any) -> bool:
    return x.dtype in (jnp.int32, jnp.int64)


def _reordered(x: jax.Array, order: jax.Array, axis: int) -> jax.Array:
    taken = jnp.moveaxis(xla.take(jnp.moveaxis(x, axis, -1), order), -1, axis)
    if not _may_count(x):
        return taken
    # The payload of `argsort` is its own positions. XLA can tell, and then gathers nothing.
    counts = (x == lax.broadcasted_iota(x.dtype, x.shape, axis)).all(axis, keepdims=True)
    return jnp.where(counts, jnp.moveaxis(order, -1, axis).astype(x.dtype), taken)


def _is_whole_bytes(dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return False
    return dtype.kind == "b" or jax.dtypes.itemsize_bits(dtype) >= 8


def sort(ctx: Any, *, dimension: int, num_keys: int, **_: Any) -> Replacement:
    keys, n = ctx.avals_in[0], ctx.avals_in[0].shape[dimension]
    is_float = jnp.issubdtype(keys.dtype, jnp.floating)
    if not all(_is_whole_bytes(x.dtype) for x in ctx.avals_in):
        return None
    if is_float and keys.dtype.itemsize == 1:  # XLA puts the NaN of only some of these last.
        return None
    if (
        num_keys != 1
        or not (_is_served(keys, n, dimension) and _stays_on_its_devices(ctx, dimension))
        or not _sort_is_faster(keys, dimension, ctx.avals_in[1:])
    ):
        return None

    def ours(x: jax.Array, *payloads: jax.Array) -> list[jax.Array]:
        keys = jnp.moveaxis(x, dimension, -1)
        if is_float:  # To `lax.sort`, -0 equals +0 and every NaN is last.
            keys = jnp.where(jnp.isnan(keys), jnp.nan, jnp.where(keys == 0, 0, keys))
        values, order = api.top_k(keys, n, largest=False)
        x = _reordered(x, order, dimension) if is_float else jnp.moveaxis(values, -1, dimension)
        return [x, *(_reordered(each, order, dimension) for each in payloads)]

    return ours
