"""Top-k, then top-p token sampling inside `scan`, over a vocabulary of 128,256.

python examples/sampling.py
"""

import functools

import jax
import jax.numpy as jnp

import jax_halfops as ho

VOCABULARY, WIDTH = 128_256, 256


def sample(key: jax.Array, logits: jax.Array, k: int, p: float) -> jax.Array:
    """A token for each row, from the fewest of its k best that hold a share p of their mass."""
    best, tokens = ho.top_k(logits, k)  # Sorted, so top-p needs no sort of its own.
    best = best.astype(jnp.float32)
    shares = jax.nn.softmax(best)
    ahead = jnp.cumsum(shares, -1) - shares
    choice = jax.random.categorical(key, jnp.where(ahead < p, best, -jnp.inf))
    return jnp.take_along_axis(tokens, choice[:, None], -1)[:, 0]


def random_model(key: jax.Array) -> jax.Array:
    """The stand-in for a language model is one table, which embeds tokens and scores them."""
    return (jax.random.normal(key, (VOCABULARY, WIDTH)) / 4).astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnames=("steps", "k"))
def generate(
    table: jax.Array, key: jax.Array, prompts: jax.Array, steps: int, k: int = 50, p: float = 0.9
) -> jax.Array:
    """Continues `[batch]` first tokens to `[batch, steps]`."""

    def step(state: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        tokens = sample(key, jnp.roll(state, 1, -1) @ table.T, k, p)
        return state / 2 + table[tokens], tokens

    return jax.lax.scan(step, table[prompts], jax.random.split(key, steps))[1].T


if __name__ == "__main__":
    model_key, sampling_key = jax.random.split(jax.random.key(0))
    table, prompts = random_model(model_key), jnp.arange(4)
    print(generate(table, sampling_key, prompts, steps=8))
