"""The primitive of ragged_dot, in the three kinds of `layout`.

`lhs` and `rhs` share a dtype, unless half rows meet float32 matrices, or one is the cotangent of a
result of another dtype.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_halfops._core import lowering, propagation, sharding, storage
from jax_halfops._core.arguments import Implementation
from jax_halfops._core.dtypes import widened
from jax_halfops._core.primitive import define, expose_to_checkify
from jax_halfops._ragged import auto_axes, batching, layout, members, native, orientation, xla
from jax_halfops._ragged.batching import Product
from jax_halfops._ragged.bias import spread
from jax_halfops._ragged.layout import Kind, Spec


def product(*operands: jax.Array, spec: Spec, implementation: Implementation) -> jax.Array:
    varying = sharding.vary_alike(*operands)
    return expose_to_checkify(_product_p.bind(*varying, spec=spec, implementation=implementation))


def _abstract_eval(
    lhs: Any, rhs: Any, _sizes: Any, local_groups: Any, *_bias: Any, spec: Spec, **_: Any
) -> Any:
    shape, whole = spec.result_shape(lhs, rhs, local_groups), lhs.sharding.update(spec=jax.P())
    return lhs.update(shape=shape, dtype=spec.dtype, sharding=whole, weak_type=False)


def _labels(*operands: Any, spec: Spec, **__: Any) -> sharding.Labels:
    lhs, rhs, result = spec.kind.letters
    each = [list(lhs), list(rhs), [None], ["g"], ["g", "n"]]
    return sharding.Labels(each[: len(operands)], [list(result)])


def sizes_on_shard(sizes: jax.Array, m: int, rows: jax.Array, axes: sharding.Axes) -> jax.Array:
    """How many of each group's rows are among this device's `rows`, which are a part of all m."""
    top = lax.axis_index(axes) * rows.shape[0]
    return jnp.diff(jnp.clip(layout.bounds(sizes, m) - top, 0, rows.shape[0]))


def _sharded(split: sharding.Split, *operands: jax.Array, spec: Spec, **params: Any) -> Any:
    (result,), m = split.labels.results, operands[0].shape[0]
    # Along g, all parts of a row but one are zero, so they may be rounded before they are added.
    is_summed = ("m" if spec.kind == Kind.WEIGHT_GRADIENT else "k") in split.axes
    part = spec._replace(dtype=widened(spec.dtype)) if is_summed else spec

    def on_shard(
        lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, local_groups: jax.Array, *bias: jax.Array
    ) -> Any:
        if "k" in split.axes:  # One of the parts gets the bias.
            is_first = lax.axis_index(split.axes["k"]) == 0
            bias = tuple(jnp.where(is_first, x, jnp.zeros_like(x)) for x in bias)
        if "m" in split.axes:
            sizes = sizes_on_shard(sizes, m, lhs, split.axes["m"])
        total = split.total(
            product(lhs, rhs, sizes, local_groups, *bias, spec=part, **params), result
        )
        return [total.astype(spec.dtype)]

    return split.run(on_shard, *operands)


def by_rows(
    mesh: Any, axes: sharding.Axes, bind: Product, *operands: jax.Array, spec: Spec
) -> jax.Array:
    """Calls `bind`, a product, on each device's rows along Auto axes."""
    rows = [0, 1] if spec.kind == Kind.WEIGHT_GRADIENT else [0]
    part = spec._replace(dtype=widened(spec.dtype)) if axes and len(rows) > 1 else spec
    on_shard = functools.partial(bind, spec=part)
    y = auto_axes.by_rows(
        mesh, axes, on_shard, operands, rows=rows, sizes=2, groups=len(operands[3])
    )
    return y.astype(spec.dtype)


def _is_stored_transposed(ctx: Any, spec: Spec) -> bool:
    matrices = ctx.avals_out[0] if spec.kind == Kind.WEIGHT_GRADIENT else ctx.avals_in[1]
    is_oriented = lowering.is_lowering_ours.get()  # Our own functions have seen to that.
    return not is_oriented and storage.of(ctx, matrices).is_transposed


def _rewrite(ctx: Any, *, spec: Spec, implementation: Any) -> Any:
    bind = functools.partial(product, implementation=implementation)
    is_gradient = spec.kind == Kind.WEIGHT_GRADIENT
    if _is_stored_transposed(ctx, spec):
        return functools.partial(orientation.on_transposes, bind, spec=spec)
    mesh = auto_axes.mesh_of(ctx)
    if mesh is None or not (axes := auto_axes.dividing(mesh, ctx.avals_in[0].shape[0])):
        return None

    def divided(*operands: jax.Array) -> jax.Array:
        y = by_rows(mesh, axes, bind, *operands, spec=spec)
        return propagation.barrier(y) if is_gradient else auto_axes.like_rows(y, operands[0])

    return divided


def _jvp(product: Product, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (lhs, rhs, *groups), result = primals[:4], product(*primals, **params)
    terms = [
        product(*pair, *groups, **params)
        for pair in [(tangents[0], rhs), (lhs, tangents[1])]
        if not any(isinstance(x, ad.Zero) for x in pair)
    ]
    moving_bias = (x for x in tangents[4:] if not isinstance(x, ad.Zero))
    terms += [spread(product, x, result, *groups, **params) for x in moving_bias]
    return result, functools.reduce(jnp.add, terms)


def _transpose(
    product: Product, ct: Any, lhs: Any, rhs: Any, *groups: Any, spec: Spec, **params: Any
) -> list[Any]:
    """`_jvp` binds no bias, so `groups` has one only under `jax.linear_transpose`."""
    if len(groups) > 2:
        raise NotImplementedError(
            "ragged_dot: with a bias it is not linear, so it has no transpose; use jax.vjp"
        )
    results: list[Any] = [None] * 4
    if isinstance(ct, ad.Zero):
        return results
    side = 0 if ad.is_undefined_primal(lhs) else 1
    *pair, kind = {
        Kind.PLAIN: [(ct, rhs, Kind.TRANSPOSED), (lhs, ct, Kind.WEIGHT_GRADIENT)],
        Kind.TRANSPOSED: [(ct, rhs, Kind.PLAIN), (ct, lhs, Kind.WEIGHT_GRADIENT)],
        Kind.WEIGHT_GRADIENT: [(rhs, ct, Kind.TRANSPOSED), (lhs, ct, Kind.PLAIN)],
    }[spec.kind][side]
    spec = spec._replace(kind=kind, dtype=(lhs, rhs)[side].aval.dtype)
    results[side] = product(*pair, *groups, spec=spec, **params)
    return results


def _of_members(*operands: jax.Array, **params: Any) -> jax.Array:
    if members.can_map(*operands, **params):
        return expose_to_checkify(_members_p.bind(*sharding.vary_alike(*operands), **params))
    return batching.as_one(product, *operands, **params)


def _sort_members(ctx: Any, *, spec: Spec, implementation: Any) -> Any:
    """Sorts the batch into one product, unless mapping the XLA form over it is faster. Deciding
    this at lowering lets each gradient choose differently from its forward product."""
    if members.beat_sorting(*ctx.avals_in, spec=spec, implementation=implementation):
        return None
    as_one = functools.partial(batching.as_one, product, implementation=implementation)
    if _is_stored_transposed(ctx, spec):
        return functools.partial(orientation.on_transposes, as_one, spec=spec)
    return functools.partial(as_one, spec=spec)


def _batch_members(operands: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
    as_one = functools.partial(batching.as_one, product, **params)
    return jax.vmap(as_one, tuple(dims))(*operands), 0


_members_p = define(
    "ragged_dot",
    "halfops_ragged_dot_members",
    abstract_eval=members.abstract_eval,
    batch=_batch_members,
    jvp=functools.partial(_jvp, _of_members),
    transpose=functools.partial(_transpose, _of_members),
    labels=members.labels,
    rewrite=_sort_members,
    xla=members.product,
)
_product_p = define(
    "ragged_dot",
    "halfops_ragged_dot",
    abstract_eval=_abstract_eval,
    batch=functools.partial(batching.batch, product, _of_members),
    jvp=functools.partial(_jvp, product),
    transpose=functools.partial(_transpose, product),
    labels=_labels,
    sharded=_sharded,
    rewrite=_rewrite,
    xla=xla.product,
    native=native.product,
    native_on_auto_axes=True,  # XLA cannot divide the gathers of the XLA form either.
)
