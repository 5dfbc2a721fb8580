"""An expert layer that no Explicit axis shards, and its derivative.

Its tangent is a linear step of its own. Forward mode runs that step as the derivative of
`unfused`, and reverse mode transposes it into `backward`. Higher orders differentiate `unfused`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_halfops._core.sharding import Axes
from jax_halfops._moe import auto_axes, fusion, native, residuals, steps
from jax_halfops._moe.backward import backward
from jax_halfops._moe.layout import Experts, Operands, Routing, Spec
from jax_halfops._moe.orientation import Swaps
from jax_halfops._moe.sealed import sealed
from jax_halfops._moe.unfused import unfused

Kept = tuple[Routing, list[jax.Array]]  # With the pre-activation.
Leaves = dict[int, jax.Array]  # Some of the operands' leaves, by number.
_NO_SWAPS = Swaps()


def _forward(
    spec: Spec, choices: jax.Array, given: Operands, keeps_z: bool
) -> tuple[jax.Array, Kept]:
    routing = steps.route(spec, choices, given.experts)
    x, weights, (up, down) = given.for_kernels()
    z, activated = steps.activate(spec, routing, x, up, keeps_z=keeps_z)
    rows = steps.multiply(spec.for_down(), routing, activated, down)
    return steps.combine(spec, routing, rows, weights), (routing, z)


@fusion.fused(native.few_tokens)
def _few_tokens(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    return _forward(spec, choices, given, keeps_z=False)[0]


def _infer(spec: Spec, choices: jax.Array, given: Operands) -> tuple[jax.Array, None]:
    if not spec.is_down_opposite and native.are_few(spec, choices, given.experts):
        return _few_tokens(spec, choices, given), None
    return _forward(spec, choices, given, keeps_z=False)[0], None


def _divided(
    function: Callable[..., Any], axes: Axes, spec: Spec, choices: jax.Array, given: Operands
) -> tuple[jax.Array, Any]:
    """Calls `function` on each device's tokens. It gives the result, and arrays for their rows."""

    def on_shard(own: Any, experts: Experts) -> Any:
        choices, x, weights = own
        return function(spec, choices, Operands(x, weights, experts)), None

    own = jax.tree.map(functools.partial(auto_axes.flat, axes), (choices, *given[:2]))
    (y, kept), _ = auto_axes.run(axes, on_shard, own, given.experts)
    return auto_axes.like(axes, y, given.x), kept


def _differentiable(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    """The layer for JAX to differentiate. It cannot linearise a nested `shard_map`."""
    is_whole = spec.activation.holds_explicit or jax.typeof(given.x).manual_axis_type.varying
    axes = () if is_whole else auto_axes.dividing(choices, given)

    def divided(choices: jax.Array, given: Operands) -> jax.Array:
        given = given.with_wide_biases() if axes else given
        return _divided(lambda *x: (unfused(*x), None), axes, spec, choices, given)[0]

    return (residuals.keeping_little(divided) if axes else divided)(choices, given)


def _of_leaves(
    spec: Spec, choices: jax.Array, given: Operands, numbers: Iterable[int]
) -> tuple[Callable[[Leaves], jax.Array], Leaves]:
    """The layer as a function of some leaves, and their values."""
    leaves, tree = jax.tree.flatten(given)

    def function(changed: Leaves) -> jax.Array:
        merged = (changed.get(i, x) for i, x in enumerate(leaves))
        return _differentiable(spec, choices, tree.unflatten(merged))

    return function, {i: leaves[i] for i in numbers}


def _tangent(
    spec: Spec, choices: jax.Array, _kept: Kept, given: Operands, moving: Leaves
) -> jax.Array:
    """`moving` has the tangents that are not zero."""
    function, values = _of_leaves(spec, choices, given, moving)
    return jax.jvp(function, (values,), (moving,))[1]


def _forward_keeping(
    spec: Spec, choices: jax.Array, given: Operands, swaps: Swaps = _NO_SWAPS
) -> tuple[jax.Array, Kept]:
    """What is kept is always divided by `spec.auto_axes`, since the passes may be lowered apart.
    Where lowering finds more devices, the backward pass makes its own, and XLA drops this."""
    spec, given = swaps.spec(spec), swaps.apply(given)
    forward = functools.partial(_forward, keeps_z=True)
    y, kept = _divided(forward, spec.auto_axes, spec, choices, given)
    is_alike = auto_axes.dividing(choices, given) == spec.auto_axes
    return y if is_alike else _fused_layer(spec, choices, given), kept


def _backward(
    spec: Spec, choices: jax.Array, kept: Kept, given: Operands, dy: jax.Array
) -> Operands:
    def on_shard(own: Any, experts: Experts) -> Any:
        (choices, x, weights, dy), kept = own
        given = Operands(x, weights, experts)
        routing, z = kept or _forward(spec, choices, given, keeps_z=True)[1]
        gradients = backward(spec, choices, routing, z, given, dy)
        return gradients[:2], gradients.experts

    axes = auto_axes.dividing(choices, given)
    tokens = jax.tree.map(functools.partial(auto_axes.flat, axes), (choices, *given[:2], dy))
    own = tokens, kept if axes == spec.auto_axes else None
    shared = (given.with_wide_biases() if axes else given).experts
    of_tokens, sums = auto_axes.run(axes, on_shard, own, shared)
    of_experts = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, given.experts)
    dx, d_weights = jax.tree.map(functools.partial(auto_axes.like, axes), of_tokens, given[:2])
    return Operands(dx, d_weights, of_experts)


def _cotangents(
    spec: Spec, choices: jax.Array, kept: Kept, given: Operands, moving: Leaves, dy: jax.Array
) -> Leaves:
    numbers = tuple(moving)

    def fused(
        choices: jax.Array, kept: Kept, given: Operands, dy: jax.Array, swaps: Swaps = _NO_SWAPS
    ) -> Leaves:
        as_stored = _backward(swaps.spec(spec), choices, kept, swaps.apply(given), dy)
        gradients = jax.tree.leaves(swaps.apply(as_stored))
        return {i: gradients[i] for i in numbers}

    def meaning(choices: jax.Array, _kept: Kept, given: Operands, dy: jax.Array) -> Leaves:
        function, values = _of_leaves(spec, choices, given, numbers)
        return jax.vjp(function, values)[1](dy)[0]

    return sealed(fused, meaning, choices, kept, given, dy)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_layer(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    return _divided(_infer, auto_axes.dividing(choices, given), spec, choices, given)[0]


def _fused_layer_jvp(spec: Spec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    choices, given = primals
    forward, meaning = (functools.partial(x, spec) for x in (_forward_keeping, _differentiable))
    y, kept = sealed(forward, meaning, choices, given)
    kept, leaves = residuals.kept(kept), enumerate(jax.tree.leaves(tangents[1]))
    moving = {i: x for i, x in leaves if not isinstance(x, SymbolicZero)}
    return y, fusion.linear(_tangent, _cotangents, spec, choices, kept, given, moving)


_fused_layer.defjvp(_fused_layer_jvp, symbolic_zeros=True)


def layer(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    """`choices` are int32, and the weights have the dtype of the sums."""
    x, _, experts = given
    if 0 in (experts.down.matrices.shape[0], choices.shape[-1]):
        return jnp.zeros_like(x)
    has_kernels = spec.implementation != "xla" and 0 not in x.shape and native.takes(x, experts)
    spec = spec._replace(has_kernels=has_kernels, auto_axes=auto_axes.dividing(choices, given))
    return (_fused_layer if spec.activation.is_named else _differentiable)(spec, choices, given)
