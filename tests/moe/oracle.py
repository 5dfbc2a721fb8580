"""Inputs for an expert layer, and its answers by a loop over the experts in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from dot.oracle import F16, F32, wide

import jax_halfops as ho
from jax_halfops._core import storage

ARRANGEMENTS = ["no gate", "halves", "interleaved", "pair"]


def draw(rng, tokens, d, h, count, k, dtype, numbers):
    """The differentiable operands of a gated layer as a pair, the choices, and a cotangent."""
    shapes = {"gate": (count, d, h), "up": (count, d, h), "w_out": (count, h, d), "x": (*tokens, d)}
    shapes |= {"b_gate": (count, h), "b_up": (count, h), "b_out": (count, d)}
    arrays = {name: numbers(rng, shape).astype(dtype) for name, shape in shapes.items()}
    arrays["weights"] = numbers(rng, (*tokens, k)).astype(F32)
    choices = rng.integers(-1, count + 1, (*tokens, k), np.int32)  # Some are dropped.
    return arrays, choices, numbers(rng, (*tokens, d)).astype(dtype)


def signs(rng, shape):
    """So small that a narrow layer with a ReLU is exact in float16, gradients included."""
    return rng.integers(-1, 2, shape)


def draw_for_relu(*shape, dtype=F16):
    """Small whole numbers, but for a half that keeps every gate off the kink at 0."""
    arrays, *rest = draw(np.random.default_rng(0), *shape, dtype, signs)
    return arrays | {"b_gate": arrays["b_gate"] + dtype.type(0.5)}, *rest


def for_silu(arrays, arrangement="halves"):
    """With these, SiLU gives exactly what ReLU gives with the arrays of `draw_for_relu`."""
    after = ["w_out"] if arrangement == "no gate" else ["up", "b_up"]
    factors = {"gate": 256, "b_gate": 256} | dict.fromkeys(after, 1 / 256)
    return arrays | {
        name: arrays[name] * arrays[name].dtype.type(factor) for name, factor in factors.items()
    }


def with_named_relu(arrays, choices, **options):
    """The same layer as with `activation=jax.nn.relu`, but through the fused steps."""
    return ours(for_silu(arrays), choices, **options)


def normal(rng, shape):
    return rng.standard_normal(shape) * (shape[1] ** -0.5 if len(shape) == 3 else 1)


def arranged(arrays, arrangement, transpose=False):
    """As the keyword arguments of `moe`."""

    def joined(gate, up):
        if arrangement == "halves":
            return jnp.concatenate([gate, up], -1)
        if arrangement == "interleaved":
            return jnp.stack([gate, up], -1).reshape(*gate.shape[:-1], 2 * gate.shape[-1])
        return gate if arrangement == "no gate" else (gate, up)

    matrices = {"w_in": joined(arrays["gate"], arrays["up"]), "w_out": arrays["w_out"]}
    # With a plain `.mT`, moe would see through it, and run the kernels for the other orientation.
    given = jax.tree.map(lambda w: storage.transposed(w) if transpose else w, matrices)
    if "b_out" in arrays:
        given |= {"b_in": joined(arrays["b_gate"], arrays["b_up"]), "b_out": arrays["b_out"]}
    given |= {"x": arrays["x"], "weights": arrays.get("weights")}
    return given | {"interleaved": arrangement == "interleaved", "transpose": transpose}


def ours(arrays, choices, arrangement="halves", transpose=False, **options):
    return ho.moe(experts=choices, **arranged(arrays, arrangement, transpose), **options)


def by_loop(arrays, choices, arrangement="halves", activation=jax.nn.silu):
    """Applies every expert to every token."""
    x, y = arrays["x"], jnp.zeros_like(arrays["x"])

    def project(x, e, matrices, bias):
        y = jnp.matmul(x, arrays[matrices][e], precision="highest")
        return y + jnp.broadcast_to(arrays[bias][e], y.shape) if bias in arrays else y

    for e in range(len(arrays["w_out"])):
        hidden = activation(project(x, e, "gate", "b_gate"))
        if arrangement != "no gate":
            hidden *= project(x, e, "up", "b_up")
        share = jnp.where(choices == e, arrays.get("weights", 1), 0).sum(-1, x.dtype, keepdims=True)
        y += share * project(hidden, e, "w_out", "b_out")
    return y


def both_passes(layer, arrays, choices, cotangent):
    y, pullback = jax.vjp(lambda arrays: layer(arrays, choices), arrays)
    return {"y": y, **pullback(cotangent)[0]}


def in_float64(function, *operands):
    """On the CPU, whose compiler is quicker."""
    widened = jax.tree.map(lambda x: x if x.dtype == np.int32 else wide(x), operands)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*widened))


def expected(arrays, choices, cotangent, arrangement="halves", activation=jax.nn.silu):
    def layer(*x):
        return by_loop(*x, arrangement, activation)

    return in_float64(lambda *x: both_passes(layer, *x), arrays, choices, cotangent)


def assert_equal(results, exact):
    jax.tree.map(
        lambda x, y: np.testing.assert_array_equal(wide(x), y, strict=True), results, exact
    )
