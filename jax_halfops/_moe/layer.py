"""An expert layer that no Explicit axis shards, and its derivative.

Its tangent is a linear step of its own. Forward mode runs that step as the derivative of
`unfused`, and reverse mode transposes it into `backward`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_halfops._moe import auto_axes, fusion, steps
from jax_halfops._moe.backward import backward
from jax_halfops._moe.layout import Experts, Operands, Routing, Spec
from jax_halfops._moe.unfused import unfused
from jax_halfops._ragged.native import ALIGNED_WIDTH

Kept = tuple[Routing, list[jax.Array]]  # With the pre-activation.


def _forward(
    spec: Spec, choices: jax.Array, given: Operands, keeps_z: bool
) -> tuple[jax.Array, Kept]:
    routing = steps.route(spec, choices, given.experts)
    x, weights, (up, down) = given.for_kernels()
    z, activated = steps.activate(spec, routing, x, up, keeps_z=keeps_z)
    rows = steps.multiply(spec, routing, activated, down)
    return steps.combine(spec, routing, rows, weights), (routing, z)


def _on_auto_axes(spec: Spec, choices: jax.Array, given: Operands) -> Spec:
    """JAX cannot linearise a nested `shard_map`, which `unfused` would need."""
    is_nested = bool(jax.typeof(given.x).manual_axis_type.varying)
    if spec.activation.holds_explicit or (is_nested and not spec.activation.is_named):
        return spec
    return spec._replace(auto_axes=auto_axes.dividing(choices, given))


def _divided(
    function: Callable[..., Any], spec: Spec, choices: jax.Array, given: Operands, *rest: Any
) -> Any:
    """Calls `function` with these arguments, on each device's tokens."""

    def on_shard(own: Any, experts: Experts) -> Any:
        choices, x, weights = own
        return function(spec, choices, Operands(x, weights, experts), *rest), None

    return auto_axes.run(spec.auto_axes, on_shard, (choices, *given[:2]), given.experts)[0]


def _tangent(
    spec: Spec, choices: jax.Array, _kept: Kept, given: Operands, moving: dict[int, Any]
) -> jax.Array:
    """`moving` has the tangents that are not zero, by the number of their leaf."""
    leaves, tree = jax.tree.flatten(given)
    spec = _on_auto_axes(spec, choices, given)  # A bare type has no mesh.

    def of_moving(changed: dict[int, jax.Array]) -> jax.Array:
        merged = (changed.get(i, x) for i, x in enumerate(leaves))
        return _divided(unfused, spec, choices, tree.unflatten(merged))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _cotangents(
    spec: Spec,
    choices: jax.Array,
    kept: Kept,
    given: Operands,
    moving: dict[int, Any],
    dy: jax.Array,
) -> dict[int, jax.Array]:
    def on_shard(own: Any, experts: Experts) -> Any:
        choices, (routing, z), dy, x, weights = own
        gradients = backward(spec, choices, routing, z, Operands(x, weights, experts), dy)
        return gradients[:2], gradients.experts

    own = choices, kept, dy, *given[:2]
    run = functools.partial(auto_axes.run, spec.auto_axes, on_shard)
    gradients = jax.tree.leaves(auto_axes.sealed(spec.auto_axes, run, own, given.experts))
    return {i: gradients[i] for i in moving}


# It lies outside the `shard_map` of Auto axes, since JAX cannot linearise one that is nested.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _flat_layer(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    return _divided(_forward, spec, choices, given, False)[0]


def _flat_layer_jvp(spec: Spec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    choices, given = primals
    forward = functools.partial(_divided, functools.partial(_forward, keeps_z=True), spec)
    y, kept = auto_axes.sealed(spec.auto_axes, forward, choices, given)
    leaves = enumerate(jax.tree.leaves(tangents[1]))
    moving = {i: x for i, x in leaves if not isinstance(x, SymbolicZero)}
    return y, fusion.linear(_tangent, _cotangents, spec, choices, kept, given, moving)


_flat_layer.defjvp(_flat_layer_jvp, symbolic_zeros=True)


def _has_kernels(x: jax.Array, experts: Experts) -> bool:
    if experts.are_quantized:
        return False
    w_out = experts.down.matrices
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in w_out.shape):
        return False
    return x.dtype.itemsize == 2 and all(size % ALIGNED_WIDTH == 0 for size in w_out.shape[1:])


def layer(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    """`choices` are int32, and the weights have the dtype of the sums."""
    x, weights, experts = given
    count, tokens = experts.down.matrices.shape[0], math.prod(x.shape[:-1])
    if 0 in (count, *choices.shape):
        return jnp.zeros_like(x)
    choices, flat, weights = jax.tree.map(
        lambda each: each.reshape(tokens, each.shape[-1]), (choices, x, weights)
    )
    has_kernels = spec.implementation != "xla" and _has_kernels(x, experts)
    given = Operands(flat, weights, experts)
    spec = _on_auto_axes(spec._replace(has_kernels=has_kernels), choices, given)
    if not spec.activation.is_named:
        return _divided(unfused, spec, choices, given).reshape(x.shape)
    return _flat_layer(spec, choices, given).reshape(x.shape)
