"""JAX's own selections and sorts, as our top_k where that is faster.

Each function takes the context and parameters of a lowering rule, and gives its verdict
on the call. Its signature lists the parameters that it knows.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import arguments, propagation, sharding
from jax_halfops._core.verdict import Left, Taken, Verdict
from jax_halfops._top_k import api, batches, native, xla
from jax_halfops._top_k.primitive import top_k_p

# XLA sorts rows up to this length by a network, and longer ones by CUB's radix sort if it can.
_SHORT_ROW = 1024
_PAIR = 2  # XLA orders a row this short by one fused comparison.

_LARGEST_K_UNSORTED = 16  # Up to this k, XLA has a stable kernel that needs no copy of the rows.
_INDEX_BYTES = 4

_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")
_SORT_KEYS = (*_INTEGERS, "float16", "bfloat16", "float32")
# In other float8 types, JAX does not put NaN where IEEE's total order does.
_SELECTION_KEYS = (*_SORT_KEYS, "float8_e4m3fn")
_PAYLOADS = (
    *(*_SELECTION_KEYS, "float8_e5m2"),
    *("int64", "uint64", "float64", "complex64", "complex128"),
)

_UNKNOWN_DTYPE = Left("we do not order or carry this dtype")
_UNFIXED_SIZES = Left("k or the row's length is symbolic, zero or too large")
_SHARDED_ROWS = Left("its rows may be sharded, and XLA would gather them for us")
_NO_FASTER = Left("ours may be no faster")
_TOO_MUCH_MEMORY = Left("ours would need too much memory")
_FASTER = "our kernel is faster"


def _has_fixed_sizes(n: Any, k: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, (n, k))) and k > 0 and n < 2**31


def _is_sharded_along(ctx: Any, axis: int) -> bool:
    return any(sharding.partitions(x.sharding.spec)[axis] for x in ctx.avals_in)


def _size(x: Any) -> int:
    return math.prod(map(arguments.estimate, x.shape))


def _selection_is_faster(x: Any, k: int, axis: int, is_approximate: bool, devices: int) -> bool:
    n, is_small = x.shape[axis], _size(x) < 2**16 * devices
    # For an approximate call, XLA has a reduction for k = 1, and a single launch for short rows.
    if n <= _PAIR or (is_approximate and (k == 1 or (n <= 64 and is_small))):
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
    # From JAX 0.12.2, XLA sorts such a row of 16-bit keys in shared memory, which beats ours.
    if n <= 4096:
        return keys.dtype.itemsize == 4
    return keys.dtype.itemsize > 1 and size <= 16 * n


def _is_last(x: Any, axis: int) -> bool:
    return axis % x.ndim == x.ndim - 1


def _selection_memory(x: Any, k: int, axis: int, is_stable: bool) -> batches.Memory:
    n, width = x.shape[axis], x.dtype.itemsize
    results = k * (width + _INDEX_BYTES)
    # XLA transposes the rows as we do, and for a stable answer with a larger k it sorts them.
    transposed = 0 if _is_last(x, axis) else n * width
    sorts = is_stable and k > _LARGEST_K_UNSORTED
    stock = max(results, transposed, sorts * n * _INDEX_BYTES)
    copies = transposed and max(transposed, results)  # Of the rows, and later of the results.

    def whole(rows: int) -> int:
        return native.peak_bytes(rows, n, k, x.dtype) + rows * copies

    return batches.Memory(stock, results + copies, whole, copied=n * width)


def _selection(
    ctx: Any, k: Any, axis: int, *, largest: bool, is_approximate: bool, is_stable: bool
) -> Verdict:
    (x,) = ctx.avals_in
    devices = sharding.auto_devices(ctx)
    if x.dtype.name not in _SELECTION_KEYS:
        return _UNKNOWN_DTYPE
    if not _has_fixed_sizes(x.shape[axis], k):
        return _UNFIXED_SIZES
    if not _selection_is_faster(x, k, axis, is_approximate, devices):
        return _NO_FASTER
    if not (batched := batches.plan(ctx, axis, _selection_memory(x, k, axis, is_stable))):
        return _TOO_MUCH_MEMORY
    select = batched(lambda rows: api.top_k(rows, k, largest=largest))

    def ours(x: jax.Array) -> list[jax.Array]:
        return [jnp.moveaxis(y, -1, axis) for y in select(jnp.moveaxis(x, axis, -1))]

    return Taken(ours, _FASTER, follows_stock=is_approximate and devices > 1)


def top_k(ctx: Any, *, k: Any, axis: int, is_stable: bool = True) -> Verdict:
    return _selection(ctx, k, axis, largest=True, is_approximate=False, is_stable=is_stable)


def approx_top_k(
    ctx: Any,
    *,
    k: Any,
    reduction_dimension: int,
    is_max_k: bool,
    aggregate_to_topk: bool,
    recall_target: float,  # The exact answer meets any target, whatever the next parameter is.
    reduction_input_size_override: int,
) -> Verdict:
    (x,), axis = ctx.avals_in, reduction_dimension
    if not aggregate_to_topk:
        return Left("it has aggregate_to_topk=False")
    if _is_sharded_along(ctx, axis):
        return _SHARDED_ROWS
    if sharding.auto_devices(ctx) > 1:
        # XLA divides our call by rows, and moves a short row as it does for its own.
        is_fixed = not any(map(jax.export.is_symbolic_dim, x.shape))
        if not (is_fixed and x.shape[axis] <= _SHORT_ROW and propagation.can_stop()):
            return _SHARDED_ROWS
    return _selection(ctx, k, axis, largest=is_max_k, is_approximate=True, is_stable=False)


def _may_count(x: Any) -> bool:
    return x.dtype in (jnp.int32, jnp.int64)


def _reordered(x: jax.Array, order: jax.Array, axis: int, number: int) -> jax.Array:
    # XLA pairs each index with its row, and stores those pairs if several gathers share them. A
    # clamp that changes nothing, but differs for each payload, keeps them inside each gather.
    own = jnp.maximum(order, -number)
    taken = jnp.moveaxis(xla.take(jnp.moveaxis(x, axis, -1), own), -1, axis)
    if not _may_count(x):
        return taken
    # The payload of `argsort` is its own positions. XLA can tell, and then gathers nothing.
    counts = (x == lax.broadcasted_iota(x.dtype, x.shape, axis)).all(axis, keepdims=True)
    return jnp.where(counts, jnp.moveaxis(order, -1, axis).astype(x.dtype), taken)


def _sort_memory(keys: Any, axis: int, payloads: Sequence[Any], is_stable: bool) -> batches.Memory:
    n, width = keys.shape[axis], keys.dtype.itemsize
    operands = width + sum(x.dtype.itemsize for x in payloads)
    # XLA sorts in place. For stability it adds the positions as a payload, unless they are one. If
    # they are, they are our order too, so either way the order costs us no more than it does XLA.
    has_positions = is_stable and any(map(_may_count, payloads))
    order = _INDEX_BYTES if payloads and not has_positions else 0
    stock = operands + order * is_stable
    transposed = 0 if _is_last(keys, axis) else operands
    is_float = jnp.issubdtype(keys.dtype, jnp.floating)
    copy = n * width * (not native.can_sort_in_place(n) if is_float else bool(transposed))

    results = n * (operands + order + transposed)

    def whole(rows: int) -> int:
        sorting = native.peak_bytes(rows, n, n, keys.dtype) + rows * copy
        # XLA lends a result's memory only to a buffer that fits in it, which the scratch does not.
        return max(sorting, rows * (results + native.scratch_bytes(rows, n, n, keys.dtype)))

    return batches.Memory(n * stock, results, whole, copied=n * width)


def _sorted_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sorted keys, and their order."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return api.top_k(x, x.shape[-1], largest=False)
    # To `lax.sort`, -0 equals +0 and every NaN is last.
    keys = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
    n, options = x.shape[-1], {"largest": False, "is_sorted": True, "implementation": None}
    _, order = top_k_p.bind(keys, k=n, in_place=native.can_sort_in_place(n), **options)
    return xla.take(x, order), order


def sort(ctx: Any, *, dimension: int, num_keys: int, is_stable: bool) -> Verdict:
    (keys, *payloads), axis = ctx.avals_in, dimension
    if num_keys != 1:
        return Left("it has several keys")
    if keys.dtype.name not in _SORT_KEYS or any(x.dtype.name not in _PAYLOADS for x in payloads):
        return _UNKNOWN_DTYPE
    if not _has_fixed_sizes(keys.shape[axis], keys.shape[axis]):
        return _UNFIXED_SIZES
    if _is_sharded_along(ctx, axis) or sharding.auto_devices(ctx) > 1:
        return _SHARDED_ROWS
    if not _sort_is_faster(keys, axis, payloads):
        return _NO_FASTER
    if not (batched := batches.plan(ctx, axis, _sort_memory(keys, axis, payloads, is_stable))):
        return _TOO_MUCH_MEMORY
    sort_rows = batched(lambda rows: _sorted_rows(rows)[: 2 if payloads else 1])

    def ours(x: jax.Array, *payloads: jax.Array) -> list[jax.Array]:
        x, *order = sort_rows(jnp.moveaxis(x, axis, -1))
        moved = (_reordered(y, order[0], axis, i) for i, y in enumerate(payloads))
        return [jnp.moveaxis(x, -1, axis), *moved]

    return Taken(ours, _FASTER)
