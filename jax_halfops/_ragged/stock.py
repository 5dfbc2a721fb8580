"""JAX's own ragged product, as ours where that is faster."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_halfops._core import arguments, extension, propagation, sharding, storage
from jax_halfops._core.verdict import Left, Taken, Verdict
from jax_halfops._quantized import native as quantized
from jax_halfops._quantized.matrices import unscaled
from jax_halfops._quantized.primitive import product_of_arrays
from jax_halfops._ragged import auto_axes, native, one_byte, orientation, stock_cost
from jax_halfops._ragged import primitive as plain
from jax_halfops._ragged.layout import LONGEST_SIDE, Kind, Spec
from jax_halfops._ragged.stock_cost import Call

Product = Callable[..., jax.Array]

# By the summed dimensions of lhs and rhs, the ragged one of lhs, and the group's in rhs.
_KINDS = {(1, 1, 0, 0): Kind.PLAIN, (1, 2, 0, 0): Kind.TRANSPOSED, (0, 0, 0): Kind.WEIGHT_GRADIENT}
_HALVES = jnp.float16, jnp.bfloat16
_USE_SHARD_MAP = "call it in a shard_map over all the axes"


@functools.cache
def primitive() -> Primitive:
    """JAX does not export it."""
    types = [((1, 1), jnp.float32), ((1, 1, 1), jnp.float32), ((1,), jnp.int32)]
    # On Explicit axes the product would need an `out_sharding`.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(lax.ragged_dot)(*(jax.ShapeDtypeStruct(*x) for x in types))
    return traced.eqns[-1].primitive


def expanded_bytes(ctx: Any, params: dict[str, Any]) -> int:
    """JAX copies each operand that has the ragged dimension, once for each group."""
    if (numbers := params.get("ragged_dot_dimension_numbers")) is None:
        return 0
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    ragged, (lhs, rhs, sizes, *_) = set(numbers.lhs_ragged_dimensions), ctx.avals_in
    copied = [] if ragged & set(batch) else [lhs, rhs] if ragged & set(summed) else [lhs]
    return sum(arguments.estimate(sizes.shape[-1] * x.size) * x.dtype.itemsize for x in copied)


def _kind(numbers: Any, lhs: Any, rhs: Any, sizes: Any) -> Kind | None:
    """`vmap` puts its dimensions first in every operand."""
    (left, right), batch = numbers.dot_dimension_numbers
    rank = len(batch[0])
    named = *left, *right, *numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions
    kind = _KINDS.get(tuple(axis - rank for axis in named))
    if kind is None or any(tuple(each) != tuple(range(rank)) for each in batch):
        return None
    has_ranks = [x.ndim - rank for x in (lhs, rhs, sizes)] == [2, len(kind.letters[1]), 1]
    return kind if has_ranks and sizes.shape[:rank] == lhs.shape[:rank] else None


def _is_known(precision: Any) -> bool:
    pair = precision if isinstance(precision, tuple) else [precision]
    return all(x is None or isinstance(x, lax.Precision) for x in pair)


def _has_known_dtypes(lhs: Any, rhs: Any, spec: Spec) -> bool:
    gives_own = lhs.dtype in _HALVES and spec.dtype in (lhs.dtype, jnp.float32)
    if rhs.dtype in one_byte.DTYPES:
        return gives_own and spec.kind != Kind.WEIGHT_GRADIENT
    if lhs.dtype == rhs.dtype != jnp.float32:
        return gives_own
    return all(x in arguments.NATIVE_DTYPES for x in (lhs.dtype, rhs.dtype, spec.dtype))


def _is_faster(call: Call, parts: int = 1, devices: int = 1) -> bool:
    if devices > 1:
        return stock_cost.is_faster_on_mesh(call, parts, devices)
    return stock_cost.is_faster(call) or stock_cost.saves_much_memory(call)


def _as_stock(ours: Product, spec: Spec, result: Any, is_transposed: bool) -> Product:
    """Gives one of our products the operands and the result of JAX's."""

    def member(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        groups = arguments.as_int32(sizes), lax.iota(jnp.int32, sizes.size)
        oriented = functools.partial(orientation.on_transposes, ours) if is_transposed else ours
        return oriented(lhs, rhs, *groups, spec=spec)

    def whole(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        if not (batch := sizes.shape[:-1]):
            y = member(lhs, rhs, sizes)
        else:
            members, groups_lead = math.prod(batch), spec.kind == Kind.WEIGHT_GRADIENT
            mapped = jax.vmap(member, out_axes=int(groups_lead)) if members > 1 else member
            first = [members] * (members > 1)
            flat = (x.reshape(*first, *x.shape[len(batch) :]) for x in (lhs, rhs, sizes))
            y = mapped(*flat).reshape(result.shape)
        return jax.reshard(y, result.sharding) if sharding.is_sharded(result, jax.typeof(y)) else y

    return whole


def _on_auto_axes(
    ctx: Any, call: Call, ours: Product, as_stock: Callable[[Product], Product]
) -> Verdict:
    if not propagation.can_stop():
        return Left("Auto axes need the Shardy partitioner", _USE_SHARD_MAP)
    if (mesh := auto_axes.mesh_of(ctx)) is None:
        return Left(
            "Auto axes need fixed sizes, and one mesh in the types that has no Explicit axis",
            f"use jax.set_mesh with a plain Mesh, or {_USE_SHARD_MAP}",
        )
    for axes in (auto_axes.dividing(mesh, call.lhs.shape[0]), ()):
        if _is_faster(call, parts := auto_axes.devices(mesh, axes), sharding.auto_devices(ctx)):
            why = f"ours is faster with 1/{parts} of the rows on each device, for any sharding"
            divided = functools.partial(plain.by_rows, mesh, axes, ours)
            return Taken(as_stock(divided), why, follows_stock=True)
    return Left(
        "on Auto axes, fetching sharded operands could cost more than ours saves", _USE_SHARD_MAP
    )


def replacement(
    ctx: mlir.LoweringRuleContext,
    *,
    ragged_dot_dimension_numbers: Any,
    precision: Any,
    group_offset: Any,
    preferred_element_type: Any,  # The result's type tells this and the next.
    out_sharding: Any = None,
) -> Verdict:
    *operands, result = list[Any]([*ctx.avals_in, *ctx.avals_out])
    if (kind := _kind(ragged_dot_dimension_numbers, *operands)) is None:
        return Left("its dimension numbers are not those of lax.ragged_dot, its vmap or a gradient")
    if group_offset is not None or not _is_known(precision):
        return Left("it has a group_offset or a dot algorithm")
    spec, (*batch, groups) = Spec(kind, result.dtype, precision), operands[2].shape
    lhs, rhs = (jax.ShapeDtypeStruct(x.shape[len(batch) :], x.dtype) for x in operands[:2])
    if not _has_known_dtypes(lhs, rhs, spec):
        return Left(f"we have no kernel from these dtypes to {spec.dtype}")
    target = quantized.TARGET if rhs.dtype in one_byte.DTYPES else native.TARGET
    if extension.PLATFORM and target not in extension.TARGETS:
        return Left("this build has no such kernel")
    shapes, members = [x.shape for x in operands], math.prod(batch)
    sides = members * lhs.shape[0], members * groups, *lhs.shape, *rhs.shape
    if arguments.may_be_empty(*shapes) or max(map(arguments.estimate, sides)) > LONGEST_SIDE:
        return Left("an operand may be empty, or has a side over 2^30")
    is_on_auto_axes, is_gradient = sharding.auto_devices(ctx) > 1, kind == Kind.WEIGHT_GRADIENT
    is_symbolic = any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)
    if batch and (is_on_auto_axes or is_symbolic or sharding.is_sharded(*operands, result)):
        return Left("it is under vmap, and sharded or of symbolic size", _USE_SHARD_MAP)

    gradient = jax.ShapeDtypeStruct((*batch, groups, *result.shape[-2:]), result.dtype)
    is_transposed, needs_copy = storage.of(ctx, gradient if is_gradient else operands[1])
    if rhs.dtype in one_byte.DTYPES:
        stored = (groups, *rhs.shape[:0:-1]) if is_transposed else rhs.shape
        if not quantized.takes(unscaled(jax.ShapeDtypeStruct(stored, rhs.dtype))):  # pyright: ignore[reportArgumentType]
            return Left("one-byte matrices need fixed sides that are multiples of 16")
    needs_copy &= not is_gradient
    call = Call(lhs, rhs, groups, spec, members, needs_copy)
    ours = functools.partial(
        product_of_arrays, implementation="native" if call.has_kernel else None
    )
    as_stock = functools.partial(_as_stock, spec=spec, result=result, is_transposed=is_transposed)
    if is_on_auto_axes:
        return _on_auto_axes(ctx, call, ours, as_stock)
    if not _is_faster(call):
        copying = ", since it would need a copy of the matrices" * needs_copy
        return Left(f"ours may be no faster{copying}")
    way = "our kernel" if call.has_kernel else "our XLA form, which keeps this precision,"
    return Taken(as_stock(ours), f"{way} is faster" + ", on the stored matrices" * is_transposed)
