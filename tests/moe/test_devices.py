"""The backward pass of a layer that several devices divide."""

import jax
import numpy as np
import pytest
from dot.oracle import BF16
from jax.sharding import AxisType

import jax_halfops as ho

pytestmark = pytest.mark.parametrize("activation", ["silu", jax.nn.relu], ids=["named", "function"])


@pytest.mark.parametrize(
    "kinds",
    [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)],
    ids=["auto", "explicit", "mixed"],
)
def test_the_parts_of_a_bias_gradient_are_added_before_they_are_rounded(kinds, activation):
    """The first device's part is 257, which bfloat16 would round to 256."""
    mesh = jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu")[:4])
    dy = np.zeros((8, 8), BF16)
    dy[[0, 1, 7]] = np.array([[256], [1], [-256]])
    tokens = np.zeros_like(dy), np.zeros((8, 1), np.int32), dy
    identity = np.eye(8, dtype=BF16)[None]
    biases = dict.fromkeys(["b_in", "b_out"], np.full((1, 8), 32, BF16))  # There the slope is 1.

    @jax.jit
    def gradients(biases, x, experts, dy):
        def layer(biases):
            return ho.moe(x, experts, None, identity, identity, activation=activation, **biases)

        return jax.vjp(layer, biases)[1](dy)[0]

    placed = jax.device_put(tokens, jax.NamedSharding(mesh, jax.P(("a", "b"))))
    for gradient in gradients(biases, *placed).values():
        np.testing.assert_array_equal(gradient, np.ones((1, 8), BF16), strict=True)


@pytest.mark.parametrize(
    ("kind", "tokens", "matrices"),
    [
        (AxisType.Explicit, jax.P("a"), jax.P()),
        (AxisType.Explicit, jax.P(), jax.P(None, "a")),
        (AxisType.Explicit, jax.P("a"), jax.P(None, None, "a")),
        (AxisType.Auto, jax.P("a"), jax.P()),
    ],
    ids=str,
)
def test_a_scan_keeps_the_pre_activation_and_no_copy_of_the_matrices(
    kind, tokens, matrices, activation
):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4])
    layers, count, rows, d, h = 3, 4, 16, 64, 128

    def struct(spec, dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    def scanned(x, stack, experts):
        def step(x, w):
            return ho.moe(x, experts, None, *w, activation=activation), None

        return jax.lax.scan(step, x, stack)[0]

    stack = [struct(matrices, BF16, layers, count, *sides) for sides in [(d, 2 * h), (h, d)]]
    types = struct(tokens, BF16, rows, d), stack, struct(tokens, np.int32, rows, 1)
    traced = jax.make_jaxpr(lambda *x: jax.vjp(scanned, *x)[1])(*types).jaxpr
    made = [x.aval for x in traced.outvars if x not in traced.invars and x.aval.dtype != np.int32]
    sharers = 4 if matrices == jax.P(None, "a") else 1  # Each has room for every token's rows.
    assert sum(x.size for x in made) == layers * rows * (d + sharers * 2 * h)
