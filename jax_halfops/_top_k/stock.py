"""JAX's own selections and sorts, as our top_k where that is faster.

Each function takes the arguments of a lowering rule. It gives a function of the operands, or None
for a call that we leave to JAX.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_halfops._core import arguments, sharding
from jax_halfops._top_k import api, native, xla

Replacement = Callable[..., Any] | None

# XLA sorts rows up to this length by a network, and longer ones by CUB's radix sort if it can.
_SHORT_ROW = 1024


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


def _selection_is_faster(x: Any, k: int, axis: int) -> bool:
    n = x.shape[axis]
    if x.dtype in arguments.NATIVE_DTYPES:  # CUB sorts one long row on the whole GPU.
        return not (x.dtype == jnp.float32 and _size(x) == n > 2**19 and k > n // 3)
    pays_for_widening = x.dtype.itemsize > 1 or _size(x) >= 2**19
    return pays_for_widening and k > 1 and (n <= _SHORT_ROW or k <= n // 16)


def _sort_is_faster(keys: Any, axis: int, are_indices: list[bool]) -> bool:
    n = keys.shape[axis]
    if n <= _SHORT_ROW:
        return n > 1 and _size(keys) >= 2**19
    # CUB takes one payload at most, and XLA packs a float's index into a key twice as wide.
    is_float_argsort = keys.dtype in arguments.NATIVE_DTYPES and any(are_indices)
    return (is_float_argsort or len(are_indices) > 1) and _size(keys) >= max(2 * n, 2**17)


def any_top_k(ctx: Any, *_: ir.Value, k: Any, axis: int, **__: Any) -> Replacement:
    ours = functools.partial(api.top_k, k=k, axis=axis)
    return ours if _is_served(ctx.avals_in[0], k, axis) else None


def top_k(ctx: Any, *_: ir.Value, k: Any, axis: int, **__: Any) -> Replacement:
    ours = any_top_k(ctx, k=k, axis=axis)
    return ours if ours and _selection_is_faster(ctx.avals_in[0], k, axis) else None


def approx_top_k(ctx: Any, *_: ir.Value, k: Any, is_max_k: bool, **params: Any) -> Replacement:
    axis = params["reduction_dimension"]
    ours = params["aggregate_to_topk"] and top_k(ctx, k=k, axis=axis)
    if not (ours and _stays_on_its_devices(ctx, axis)):
        return None
    return functools.partial(ours, largest=is_max_k)


def _counts_along(x: ir.Value, axis: int) -> bool:
    """Whether this operand is each element's index, as in `argsort`. `vmap` broadcasts that."""
    maker = getattr(x.owner, "opview", x.owner)
    if isinstance(maker, stablehlo.BroadcastInDimOp):
        axes, source = list(maker.broadcast_dimensions), maker.operand
        if axis not in axes or ir.RankedTensorType(source.type).shape[axes.index(axis)] == 1:
            return False
        return _counts_along(source, axes.index(axis))
    return isinstance(maker, stablehlo.IotaOp) and maker.iota_dimension.value == axis


def _is_whole_bytes(dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return False
    return dtype.kind == "b" or jax.dtypes.itemsize_bits(dtype) >= 8


def sort(ctx: Any, *operands: ir.Value, dimension: int, num_keys: int, **_: Any) -> Replacement:
    keys, n = ctx.avals_in[0], ctx.avals_in[0].shape[dimension]
    is_float = jnp.issubdtype(keys.dtype, jnp.floating)
    if not all(_is_whole_bytes(x.dtype) for x in ctx.avals_in):
        return None
    if is_float and keys.dtype.itemsize == 1:  # XLA puts the NaN of only some of these last.
        return None
    are_indices = [
        aval.dtype in (jnp.int32, jnp.uint32, jnp.int64, jnp.uint64) and _counts_along(x, dimension)
        for x, aval in zip(operands, ctx.avals_in, strict=True)
    ]
    if (
        num_keys != 1
        or not (_is_served(keys, n, dimension) and _stays_on_its_devices(ctx, dimension))
        or not _sort_is_faster(keys, dimension, are_indices[1:])
    ):
        return None

    def ours(*operands: jax.Array) -> list[jax.Array]:
        rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
        keys = rows[0]
        if is_float:  # To `lax.sort`, -0 equals +0 and every NaN is last.
            keys = jnp.where(jnp.isnan(keys), jnp.nan, jnp.where(keys == 0, 0, keys))
        values, order = api.top_k(keys, n, largest=False)
        results = [
            order.astype(x.dtype) if is_index else xla.take(x, order)
            for x, is_index in zip(rows, are_indices, strict=True)
        ]
        results[0] = results[0] if is_float else values
        return [jnp.moveaxis(x, -1, dimension) for x in results]

    return ours
