"""Trains a mixture-of-experts block in Flax, with Optax, to imitate a random network.

python examples/experts.py
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jax_halfops as ho

OPTIMIZER = optax.adam(3e-3)
BALANCE = 0.01  # The weight of the loss that evens the experts' loads.


class Experts(nn.Module):
    """Each token chooses its experts, and none is dropped however uneven their loads are."""

    count: int = 8
    experts_per_token: int = 2

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and a loss that is 1 when the loads are even."""
        width = x.shape[-1]
        matrices = nn.initializers.lecun_normal(batch_axis=0)
        w_in = self.param("in", matrices, (self.count, width, 4 * width))
        w_out = self.param("out", matrices, (self.count, 4 * width, width))

        shares = jax.nn.softmax(nn.Dense(self.count, name="router")(x))
        weights, experts = ho.top_k(shares, self.experts_per_token)
        # The layer rounds the float32 matrices to the dtype of its tokens.
        y = ho.moe(x.astype(jnp.bfloat16), experts, weights, w_in, w_out, activation="gelu")

        loads = jax.nn.one_hot(experts, self.count).mean((0, 1))
        return y.astype(jnp.float32), self.count * loads @ shares.mean(0)


@functools.partial(jax.jit, static_argnames=("tokens", "width"))
def batch(step: int, tokens: int, width: int) -> tuple[jax.Array, jax.Array]:
    """Fresh inputs, and what a fixed random layer makes of them."""
    teacher = jax.random.normal(jax.random.key(0), (width, width)) / width**0.5
    x = jax.random.normal(jax.random.fold_in(jax.random.key(1), step), (tokens, width))
    return x, jnp.tanh(x @ teacher)


@jax.jit
def initial_state(x: jax.Array) -> Any:
    params = Experts().init(jax.random.key(2), x)
    return params, OPTIMIZER.init(params)


@jax.jit
def train_step(state: Any, x: jax.Array, target: jax.Array) -> tuple[Any, jax.Array]:
    def losses(params: Any) -> tuple[jax.Array, jax.Array]:
        y, imbalance = Experts().apply(params, x)
        error = optax.squared_error(y, target).mean()
        return error + BALANCE * imbalance, error

    params, moments = state
    gradients, loss = jax.grad(losses, has_aux=True)(params)
    updates, moments = OPTIMIZER.update(gradients, moments)
    return (optax.apply_updates(params, updates), moments), loss


def train(steps: int = 100, tokens: int = 512, width: int = 32) -> list[float]:
    """The loss at each step."""
    state, losses = initial_state(batch(0, tokens, width)[0]), []
    for step in range(steps):
        state, loss = train_step(state, *batch(step, tokens, width))
        losses.append(loss)
    return [float(loss) for loss in losses]


if __name__ == "__main__":
    losses = train()
    for step in range(0, len(losses), 10):
        print(f"steps {step:2} to {step + 9:2}: loss {sum(losses[step : step + 10]) / 10:.4f}")
