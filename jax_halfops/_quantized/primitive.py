"""The primitive of a ragged product with quantized matrices. `layout` describes its operands."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_halfops._core import lowering, sharding, storage
from jax_halfops._core.arguments import Implementation
from jax_halfops._core.dtypes import widened
from jax_halfops._core.primitive import Site, define, expose_to_checkify
from jax_halfops._quantized import batching, division, gradient, native, xla
from jax_halfops._quantized.layout import ROLES, Operands, Spec
from jax_halfops._quantized.matrices import ARRAYS, Matrices, Quantized, encoding_of, unscaled
from jax_halfops._ragged import auto_axes, orientation
from jax_halfops._ragged import layout as ragged
from jax_halfops._ragged import primitive as plain
from jax_halfops._ragged.bias import spread

Names = tuple[str, ...]


def _bind(x: Operands, spec: Spec, implementation: Implementation) -> jax.Array:
    params = {"names": tuple(x), "spec": spec, "implementation": implementation}
    return expose_to_checkify(_product_p.bind(*sharding.vary_alike(*x.values()), **params))


def _named(names: Names, operands: Sequence[Any]) -> Operands:
    return dict(zip(names, operands, strict=True))


def _operands(matrices: Quantized, sizes: jax.Array, local_groups: jax.Array) -> Operands:
    arrays = {name: x for name in ARRAYS if (x := getattr(matrices, name)) is not None}
    return arrays | {"sizes": sizes, "local_groups": local_groups}


def product(
    lhs: jax.Array,
    rhs: Matrices,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: ragged.Spec,
    implementation: Implementation,
) -> jax.Array:
    """`_ragged.primitive.product`, for matrices of either kind."""
    if not isinstance(rhs, Quantized):
        params = {"spec": spec, "implementation": implementation}
        return plain.product(lhs, rhs, sizes, local_groups, *bias, **params)
    result = "outputs" if spec.kind == ragged.Kind.TRANSPOSED else "inputs"
    ours = Spec(result, encoding_of(rhs), spec.dtype, spec.precision)
    x = {ours.rows: lhs} | _operands(rhs, sizes, local_groups)
    return _bind(x | {"bias": bias[0]} if bias else x, ours, implementation)


def product_of_arrays(lhs: jax.Array, rhs: jax.Array, *rest: jax.Array, **params: Any) -> jax.Array:
    """`product`, in which matrices of one byte are int8 or fp8 ones with no scales."""
    return product(lhs, unscaled(rhs) if rhs.dtype.itemsize == 1 else rhs, *rest, **params)


def _has_gradient(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype != jnp.float8_e8m0fnu


def gradients(
    matrices: Quantized, inputs: jax.Array, outputs: jax.Array, sizes: jax.Array, precision: Any
) -> Quantized:
    """That of each array, given the rows and their result's cotangent. Codes get zeros."""
    x = {"inputs": inputs, "outputs": outputs}
    x |= _operands(matrices, sizes, lax.iota(jnp.int32, sizes.size))

    def of(name: Any) -> jax.Array:
        if not _has_gradient(x[name]):
            return jnp.zeros_like(x[name])
        others = {each: array for each, array in x.items() if each != name}
        return _bind(others, Spec(name, encoding_of(matrices), x[name].dtype, precision), "xla")

    return encoding_of(matrices).holding(*(of(name) for name in ARRAYS if name in x))


def _abstract_eval(*avals: Any, names: Names, spec: Spec, **_: Any) -> Any:
    shape, whole = spec.result_shape(_named(names, avals)), avals[0].sharding.update(spec=jax.P())
    return avals[0].update(shape=shape, dtype=spec.dtype, sharding=whole, weak_type=False)


def _labels(*avals: Any, names: Names, spec: Spec, **_: Any) -> sharding.Labels:
    """A side whose shards would not be whole blocks is gathered."""
    matrices = spec.matrices(_named(names, avals))
    sides: list[str | None] = ["outputs", "inputs"]
    while True:
        each = dict(zip(ARRAYS, division.labels(matrices, ["g", *sides]), strict=False))
        each |= {"outputs": ["m", sides[0]], "inputs": ["m", sides[1]]}
        each |= {"sizes": [None], "local_groups": ["g"], "bias": ["g", each[spec.result][-1]]}
        labels = sharding.Labels([each[name] for name in names], [each[spec.result]])
        split = sharding.split(labels, *avals)
        parts = [division.devices(split.mesh, split.axes.get(side)) for side in sides]
        kept = [
            x if division.divides(matrices, i - 2, parts[i]) else None for i, x in enumerate(sides)
        ]
        if kept == sides:
            return labels
        sides = kept


def _sharded(
    split: sharding.Split, *operands: jax.Array, names: Names, spec: Spec, implementation: Any
) -> Any:
    (result,), m = split.labels.results, _named(names, operands)[spec.rows].shape[0]
    # Along g, all parts of a row but one are zero, so they may be rounded before they are added.
    is_summed = any(label != "g" and label not in result for label in split.axes)
    part = spec._replace(dtype=widened(spec.dtype)) if is_summed else spec

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        x = _named(names, shards)
        if "bias" in x and spec.rows in split.axes:  # One of the parts gets the bias.
            is_first = lax.axis_index(split.axes[spec.rows]) == 0
            x["bias"] = jnp.where(is_first, x["bias"], jnp.zeros_like(x["bias"]))
        if "m" in split.axes:
            x["sizes"] = plain.sizes_on_shard(x["sizes"], m, x[spec.rows], split.axes["m"])
        return [split.total(_bind(x, part, implementation), result).astype(spec.dtype)]

    return split.run(on_shard, *operands)


def _jvp(
    primals: Sequence[jax.Array], tangents: Any, *, names: Names, spec: Spec, implementation: Any
) -> tuple[jax.Array, Any]:
    x = _named(names, primals)
    result, groups = _bind(x, spec, implementation), (x["sizes"], x["local_groups"])
    linear = {name: each for name, each in x.items() if name != "bias"}
    params = {"spec": spec.as_ragged, "implementation": implementation}

    def term(name: str, tangent: jax.Array) -> jax.Array:
        if not _has_gradient(x[name]):
            raise TypeError(
                "Quantized: float8_e8m0fnu scales cannot hold a gradient, which may be zero or "
                "negative; leave them out of the differentiated arguments"
            )
        if name == "bias":
            return spread(plain.product, tangent, result, *groups, **params)
        if name == "values" and spec.gives_rows and "scales" not in x:  # Its gradient has kernels.
            return plain.product(
                x[spec.rows], tangent.astype(x[spec.rows].dtype), *groups, **params
            )
        return _bind(linear | {name: tangent}, spec, implementation)

    terms = [
        term(name, tangent)
        for name, tangent in _named(names, tangents).items()
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(jnp.add, terms)


def _transpose(ct: Any, *operands: Any, names: Names, spec: Spec, implementation: Any) -> list[Any]:
    """`_jvp` binds no bias, so there is one only under `jax.linear_transpose`."""
    if "bias" in names:
        raise NotImplementedError(
            "ragged_dot: with a bias it is not linear, so it has no transpose; use jax.vjp"
        )
    if isinstance(ct, ad.Zero):
        return [None] * len(names)
    x = _named(names, operands)
    (role,) = (name for name in ROLES if name in x and ad.is_undefined_primal(x[name]))
    transposed = spec._replace(result=role, dtype=x.pop(role).aval.dtype)
    result = _bind(x | {spec.result: ct}, transposed, implementation)
    return [result if name == role else None for name in names]


def _rewrite(ctx: Any, *, names: Names, spec: Spec, implementation: Any) -> Any:
    if not spec.gives_rows:
        return None
    avals = _named(names, ctx.avals_in)
    may_transpose = "scales" not in names and not lowering.is_lowering_ours.get()
    if may_transpose and storage.of(ctx, avals["values"]).is_transposed:
        bind = functools.partial(product_of_arrays, implementation=implementation)
        wanted = spec.rows, "values", "sizes", "local_groups", "bias"
        order = [names.index(name) for name in wanted if name in names]
        return lambda *x: orientation.on_transposes(
            bind, *(x[i] for i in order), spec=spec.as_ragged
        )
    mesh = auto_axes.mesh_of(ctx)
    if mesh is None or not (axes := auto_axes.dividing(mesh, avals[spec.rows].shape[0])):
        return None

    def on_shard(*shards: jax.Array) -> jax.Array:
        return _bind(_named(names, shards), spec, implementation)

    def divided(*operands: jax.Array) -> jax.Array:
        rows, sizes = names.index(spec.rows), names.index("sizes")
        y = auto_axes.by_rows(mesh, axes, on_shard, operands, rows=[rows], sizes=sizes)
        return auto_axes.like_rows(y, operands[rows])

    return divided


def _lower(form: Any, *operands: jax.Array, names: Names, spec: Spec, site: Site) -> jax.Array:
    x = _named(names, operands)
    if not spec.gives_rows:
        return gradient.of_matrices(x, spec, site)
    rest = (x[name] for name in ("sizes", "local_groups", "bias") if name in x)
    return form(x[spec.rows], spec.matrices(x), *rest, spec=spec.as_ragged, site=site)


_product_p = define(
    "ragged_dot",
    "halfops_quantized_ragged_dot",
    abstract_eval=_abstract_eval,
    batch=functools.partial(batching.batch, _bind),
    jvp=_jvp,
    transpose=_transpose,
    labels=_labels,
    sharded=_sharded,
    rewrite=_rewrite,
    xla=functools.partial(_lower, xla.product),
    native=functools.partial(_lower, native.product),
    native_on_auto_axes=True,  # XLA cannot divide the gathers of the XLA form either.
)
