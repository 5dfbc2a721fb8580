"""An expert layer with any activation, which JAX differentiates by itself.

It keeps no more than `backward` needs, by the same identity. The result is computed as
`s * (A @ w_out)`, which keeps s in float32, and differentiated as `(s * A) @ w_out`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_halfops._moe import residuals, steps
from jax_halfops._moe.activations import Activation
from jax_halfops._moe.layout import Operands, Projection, Routing, Spec


def _weighted_last(
    spec: Spec,
    dtype: Any,
    routing: Routing,
    activated: jax.Array,
    weights: jax.Array | None,
    down: Projection,
) -> jax.Array:
    rows = steps.multiply(spec, routing, activated.astype(dtype), down)
    return steps.combine(spec, routing, rows, weights)


_down = jax.custom_jvp(_weighted_last, nondiff_argnums=(0, 1))


@functools.partial(_down.defjvp, symbolic_zeros=True)
def _down_jvp(spec: Spec, dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    routing, (leaves, tree) = primals[0], jax.tree.flatten(primals[1:])

    def weighted_first(changed: dict[int, jax.Array]) -> jax.Array:
        activated, weights, down = tree.unflatten(changed.get(i, x) for i, x in enumerate(leaves))
        if weights is None:
            return _weighted_last(spec, dtype, routing, activated, None, down)
        shares = steps.to_shares(spec, routing, weights)
        rows = steps.multiply(
            spec, routing, (shares * activated).astype(dtype), down._replace(bias=None)
        )
        if down.bias is not None:
            rows += steps.spread(spec, routing, shares, down.bias, dtype)
        return steps.combine(spec, routing, rows)

    each = enumerate(jax.tree.leaves(tangents[1:]))
    moving = {i: x for i, x in each if not isinstance(x, SymbolicZero)}
    _, tangent = jax.jvp(weighted_first, ({i: leaves[i] for i in moving},), (moving,))
    return _down(spec, dtype, *primals), tangent


def unfused(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    # Primitives hash their parameters, so they do not get the caller's function.
    bare = spec._replace(activation=Activation(jnp.positive))
    routing = residuals.kept(steps.route(bare, choices, given.experts))

    @jax.checkpoint
    def first(given: Operands) -> list[jax.Array]:
        x, _, (up, _) = given.for_kernels()
        return [steps.project(bare, routing, x, each) for each in up]

    @jax.checkpoint
    def second(given: Operands, z: list[jax.Array]) -> jax.Array:
        _, weights, (_, down) = given.for_kernels()
        return _down(
            bare.for_down(), given.x.dtype, routing, steps.activated(spec, z), weights, down
        )

    return second(given, residuals.kept(first(given)))
