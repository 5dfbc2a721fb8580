"""The backward pass of an expert layer, from its operands, its routing and its pre-activation.

With A the activation and s a router weight, `s * (A @ w_out)` is also `(s * A) @ w_out`. Seen that
way, the gradient of s needs A but not the experts' outputs, and nothing is divided by s.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_halfops._core.arguments import estimate
from jax_halfops._core.dtypes import widened
from jax_halfops._moe import native, steps
from jax_halfops._moe.fusion import fused
from jax_halfops._moe.layout import Experts, Operands, Projection, Routing, Spec
from jax_halfops._quantized.matrices import Matrices, Quantized
from jax_halfops._quantized.primitive import gradients as of_quantized

# Gathering slows a weight gradient by a tenth. Beside rows this wide, a copy costs less than that.
_WIDEST_GATHERING = 4096
_TERMS = 4  # Three halves hold a float32's digits. In float16, a tiny one needs another.


def _as_terms(x: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, np.ndarray]:
    """Numbers in `dtype` along a new last axis, which tensor cores can multiply, and their units.
    Their weighted sum is `x`. With no units, the later ones would underflow in float16."""
    if x.dtype == dtype or dtype.itemsize > 2:
        return x.astype(dtype)[..., None], np.ones(1, widened(dtype))
    info, rest, terms = jnp.finfo(dtype), x.astype(jnp.float32), []
    ratio = 2.0 ** (info.nmant + 1)
    for _ in range(_TERMS):
        # XLA may skip the rounding of a cast that is cast back.
        terms.append(lax.reduce_precision(rest, info.nexp, info.nmant))
        rest = (rest - terms[-1]) * ratio
    return jnp.stack(terms, -1).astype(dtype), np.float32(ratio ** -np.arange(_TERMS))


def _of_matrices(
    spec: Spec,
    routing: Routing,
    matrices: Matrices,
    inputs: jax.Array,
    outputs: jax.Array,
    gathers_outputs: bool,
) -> Matrices:
    if isinstance(matrices, Quantized):
        rows = steps.gather(spec, routing, outputs if gathers_outputs else inputs)
        pair = (inputs, rows) if gathers_outputs else (rows, outputs)
        return of_quantized(matrices, *pair, routing.sizes, spec.precision)
    pair = (outputs, inputs) if spec.transpose else (inputs, outputs)
    gathers_rhs = gathers_outputs != spec.transpose
    if estimate(pair[not gathers_rhs].shape[1]) >= _WIDEST_GATHERING:
        spec = spec._replace(has_kernels=False)
    return steps.weight_gradient(spec, routing, *pair, gathers_rhs=gathers_rhs, dtype=inputs.dtype)


@fused(native.bias_gradient)
def _of_bias(
    spec: Spec, routing: Routing, x: jax.Array, shares: jax.Array | None, *, gathers: bool
) -> jax.Array:
    """Each expert's sum of its rows times their shares. If it `gathers`, `x` is tokens."""
    ones = jnp.ones_like(routing.tokens, x.dtype)
    terms, units = _as_terms(ones if shares is None else shares[:, 0], x.dtype)
    sums = steps.sum_by_expert(
        spec, routing, terms, steps.gather(spec, routing, x) if gathers else x
    )
    return (sums * units[None, :, None]).sum(1)


def _through_b_out(choices: jax.Array, b_out: jax.Array, dy: jax.Array) -> jax.Array:
    """The part of the weights' gradient that `b_out` gives. For every expert at once it is a
    product of the router's size, which is cheaper than gathering the biases."""
    wide = widened(dy.dtype)
    terms, units = _as_terms(b_out, dy.dtype)
    dots = jnp.einsum("td,gdi->tgi", dy, terms, precision="highest", preferred_element_type=wide)
    is_kept = (choices >= 0) & (choices < b_out.shape[0])
    dots = (dots * units[None, None]).sum(-1)
    chosen = jnp.take_along_axis(dots, jnp.where(is_kept, choices, 0), 1, mode="clip")
    return jnp.where(is_kept, chosen, 0)


def backward(
    spec: Spec,
    choices: jax.Array,
    routing: Routing,
    z: list[jax.Array],
    given: Operands,
    dy: jax.Array,
) -> Operands:
    """The gradient of every operand. XLA drops the steps of those that are not wanted."""
    x, weights, (up, down) = given.for_kernels()
    shares = None if weights is None else steps.to_shares(spec, routing, weights)
    dz, weighted, d_shares = steps.activate_backward(
        spec.for_down(), routing, dy, down.matrices, shares, z
    )

    d_weights = None if weights is None else steps.from_shares(spec, routing, d_shares)
    if d_weights is not None and (b_out := given.experts.down.bias) is not None:
        d_weights += _through_b_out(choices, b_out, dy)
    d_down = Projection(
        _of_matrices(spec.for_down(), routing, down.matrices, weighted, dy, gathers_outputs=True),
        None if down.bias is None else _of_bias(spec, routing, dy, shares, gathers=True),
    )
    d_up = tuple(
        Projection(
            _of_matrices(spec, routing, each.matrices, x, rows, gathers_outputs=False),
            None if each.bias is None else _of_bias(spec, routing, rows, None, gathers=False),
        )
        for each, rows in zip(up, dz, strict=True)
    )
    if len(up) == 1:
        rows = steps.multiply(spec.transposed(), routing, dz[0], up[0]._replace(bias=None))
    else:
        rows = steps.sum_of_products(spec.transposed(), routing, dz, [y.matrices for y in up])
    gradients = Operands(steps.combine(spec, routing, rows), d_weights, Experts(d_up, d_down))
    return jax.tree.map(lambda gradient, operand: gradient.astype(operand.dtype), gradients, given)
