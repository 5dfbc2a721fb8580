"""A bias's gradient where several devices each hold a part of its sum."""

import jax
import numpy as np
import pytest
from dot.oracle import BF16
from jax.sharding import AxisType

import jax_halfops as ho


@pytest.mark.parametrize("activation", ["silu", jax.nn.relu], ids=["named", "function"])
@pytest.mark.parametrize(
    "kinds",
    [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)],
    ids=["auto", "explicit", "mixed"],
)
def test_devices_add_their_parts_before_they_are_rounded(kinds, activation):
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
