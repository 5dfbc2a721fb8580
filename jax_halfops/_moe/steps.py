"""The steps of an expert layer, on `dispatch`, `ragged_dot` and `combine`.

Those that are `fused` have a twin in `native`, which gathers inside its product. Tokens are
`[tokens, d]` and rows `[tokens * k, ...]`. Matrices are quantized or have the tokens' dtype, and
biases have that of the sums. So do `shares`, the router's weight for each row. csrc/moe/gate.h
defines z, A and G.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core.dtypes import widened
from jax_halfops._experts.layout import Role
from jax_halfops._experts.native import MOST_EXPERTS
from jax_halfops._experts.primitive import move, order
from jax_halfops._moe import native
from jax_halfops._moe.fusion import fused
from jax_halfops._moe.layout import Experts, Projection, Routing, Spec
from jax_halfops._quantized.matrices import Matrices, Quantized
from jax_halfops._quantized.primitive import product
from jax_halfops._ragged import layout as ragged


def _move(spec: Spec, places: jax.Array, arrays: dict[Role, jax.Array], to: Role) -> jax.Array:
    return move(places, arrays, to, batch_rank=0, implementation=spec.implementation)


def gather(spec: Spec, routing: Routing, x: jax.Array) -> jax.Array:
    return _move(spec, routing.places, {Role.TOKENS: x}, Role.ROWS)


def combine(
    spec: Spec, routing: Routing, rows: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    arrays = {Role.ROWS: rows} | ({} if weights is None else {Role.WEIGHTS: weights})
    return _move(spec, routing.places, arrays, Role.TOKENS)


def _column(x: jax.Array) -> jax.Array:
    """Under `vmap` along an Explicit axis, JAX 0.10 cannot do this in one reshape."""
    return x.ravel()[:, None]


def to_shares(spec: Spec, routing: Routing, weights: jax.Array) -> jax.Array:
    """From `[tokens, k]` to a column with an element for each row."""
    return _move(spec, _column(routing.places), {Role.TOKENS: _column(weights)}, Role.ROWS)


def from_shares(spec: Spec, routing: Routing, shares: jax.Array) -> jax.Array:
    column = _move(spec, _column(routing.places), {Role.ROWS: shares}, Role.TOKENS)
    return column[:, 0].reshape(routing.places.shape)


def _ragged(
    spec: Spec, routing: Routing, kind: ragged.Kind, dtype: Any, lhs: Any, rhs: Any, *bias: Any
) -> jax.Array:
    groups = routing.sizes, lax.iota(jnp.int32, routing.sizes.size)
    described = ragged.Spec(kind, dtype, spec.precision)
    return product(lhs, rhs, *groups, *bias, spec=described, implementation=spec.implementation)


def _kind(spec: Spec) -> ragged.Kind:
    return ragged.Kind.TRANSPOSED if spec.transpose else ragged.Kind.PLAIN


def _multiply(spec: Spec, routing: Routing, rows: jax.Array, projection: Projection) -> jax.Array:
    operands = (each for each in projection if each is not None)
    return _ragged(spec, routing, _kind(spec), rows.dtype, rows, *operands)


def multiply(spec: Spec, routing: Routing, rows: jax.Array, projection: Projection) -> jax.Array:
    is_quantized = isinstance(projection.matrices, Quantized)
    step = fused(native.multiply_quantized)(_multiply) if is_quantized else _multiply
    return step(spec, routing, rows, projection)


def spread(
    spec: Spec, routing: Routing, shares: jax.Array, bias: jax.Array, dtype: Any
) -> jax.Array:
    """Each row's share of its expert's bias."""
    exact = spec._replace(precision="highest")
    return _ragged(exact, routing, ragged.Kind.PLAIN, dtype, shares, bias[:, None])


def sum_by_expert(spec: Spec, routing: Routing, factors: jax.Array, rows: jax.Array) -> jax.Array:
    """For each expert and each column of `factors`, the sum of its rows times that column."""
    exact, kind = spec._replace(precision="highest"), ragged.Kind.WEIGHT_GRADIENT
    return _ragged(exact, routing, kind, widened(rows.dtype), factors, rows)


def _route(spec: Spec, choices: jax.Array, *, count: int) -> Routing:
    options = {"batch_rank": 0, "implementation": spec.implementation}
    places, _, sizes = order(choices, experts=count, **options)
    rows = jnp.where(places < 0, ~places, places)
    own = lax.broadcasted_iota(jnp.int32, places.shape, 0)
    tokens = jnp.zeros_like(rows, shape=rows.size).at[rows].set(own, unique_indices=True)
    return Routing(places, tokens, sizes)


def route(spec: Spec, choices: jax.Array, experts: Experts) -> Routing:
    count = experts.down.matrices.shape[0]
    fits = (
        not jax.export.is_symbolic_dim(choices.shape[1])
        and spec.has_kernels
        and count <= MOST_EXPERTS
    )
    return (fused(native.route)(_route) if fits else _route)(spec, choices, count=count)


@fused(native.project)
def project(spec: Spec, routing: Routing, x: jax.Array, projection: Projection) -> jax.Array:
    return multiply(spec, routing, gather(spec, routing, x), projection)


def activated(spec: Spec, z: Sequence[jax.Array]) -> jax.Array:
    """In the dtype of the sums."""
    return spec.activation(*(x.astype(widened(x.dtype)) for x in spec.arrangement.gate_and_up(z)))


@fused(native.activate)
def activate(
    spec: Spec, routing: Routing, x: jax.Array, up: Sequence[Projection], *, keeps_z: bool
) -> tuple[list[jax.Array], jax.Array]:
    """The pre-activation if it `keeps_z`, and A."""
    z = [project(spec, routing, x, each) for each in up]
    return z if keeps_z else [], activated(spec, z).astype(x.dtype)


@fused(native.activate_backward)
def activate_backward(
    spec: Spec,
    routing: Routing,
    dy: jax.Array,
    w_out: Matrices,
    shares: jax.Array | None,
    z: list[jax.Array],
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """The gradient of z, the shares times A, and the gradient of the shares."""
    value, pullback = jax.vjp(lambda z: activated(spec, z), z)
    g = project(spec.transposed(), routing, dy, Projection(w_out, None))
    unweighted = g.astype(value.dtype)
    (dz,) = pullback(unweighted if shares is None else shares * unweighted)
    weighted = value if shares is None else shares * value
    return dz, weighted.astype(dy.dtype), (unweighted * value).sum(1, keepdims=True)


@fused(native.sum_of_products)
def sum_of_products(
    spec: Spec, routing: Routing, rows: Sequence[jax.Array], matrices: Sequence[Matrices]
) -> jax.Array:
    dtype, pairs = rows[0].dtype, zip(rows, matrices, strict=True)
    first, second = (_ragged(spec, routing, _kind(spec), widened(dtype), *each) for each in pairs)
    return (first + second).astype(dtype)


@fused(native.weight_gradient)
def weight_gradient(
    spec: Spec, routing: Routing, lhs: jax.Array, rhs: jax.Array, *, gathers_rhs: bool, dtype: Any
) -> jax.Array:
    """Each expert's `lhs.T @ rhs`, of which one is tokens and the other rows."""
    pair = (lhs, gather(spec, routing, rhs)) if gathers_rhs else (gather(spec, routing, lhs), rhs)
    return _ragged(spec, routing, ragged.Kind.WEIGHT_GRADIENT, dtype, *pair)
