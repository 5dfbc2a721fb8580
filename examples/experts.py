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


class Experts(nn.Module):
    """Each expert chooses its tokens, so the load is even and the experts' products are a batch."""

    count: int = 8
    experts_per_token: int = 2  # On average.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        tokens, width = x.shape
        matrices = nn.initializers.lecun_normal(batch_axis=0)
        weights = (
            self.param("up", matrices, (self.count, width, 4 * width)),
            self.param("bias", nn.initializers.zeros, (self.count, 1, 4 * width)),
            self.param("down", matrices, (self.count, 4 * width, width)),
        )
        up, bias, down = (each.astype(jnp.bfloat16) for each in weights)

        affinity = jax.nn.softmax(nn.Dense(self.count, name="router")(x))
        gates, chosen = ho.top_k(affinity.T, tokens * self.experts_per_token // self.count)
        hidden = ho.fast_gelu(ho.batched_dot(x.astype(jnp.bfloat16)[chosen], up), bias)
        outputs = ho.batched_dot(hidden, down).astype(jnp.float32)
        return jnp.zeros_like(x).at[chosen].add(gates[..., None] * outputs)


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
    params, moments = state
    loss, gradients = jax.value_and_grad(
        lambda params: optax.squared_error(Experts().apply(params, x), target).mean()
    )(params)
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
