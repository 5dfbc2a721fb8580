"""sample in plain XLA. It sorts only for top-k and top-p.

Every sum is a fixed tree of pairs. XLA's own reductions would change with the batch, and a running
sum would lose a long tail of tiny tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core.primitive import Site
from jax_halfops._sample import layout
from jax_halfops._sample.layout import KEEP_ALL, LARGEST_VOCABULARY, Options


def _exponents(logits: jax.Array, best: jax.Array, temperature: jax.Array) -> jax.Array:
    """The logarithm of each probability over the best one's. Halves cannot overflow."""
    x, best = logits.astype(jnp.float32), best.astype(jnp.float32)
    limits = jnp.finfo(jnp.float32)
    rate = jnp.clip(2 / temperature, limits.tiny, limits.max)
    return jnp.where(x == best, 0, (x / 2 - best / 2) * rate)


def _tree(masses: jax.Array) -> jax.Array:
    """Node i is the sum of nodes 2i and 2i + 1. The second half holds the masses."""
    levels = [jnp.pad(masses, (0, (1 << (masses.size - 1).bit_length()) - masses.size))]
    while levels[0].size > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    return jnp.concatenate([levels[0], *levels])


def _descend(tree: jax.Array, choose: Callable[..., Any], state: jax.Array) -> jax.Array:
    """`choose(depth, left, right, state)` says whether to go right, and gives the next state."""

    def step(depth: jax.Array, carry: Any) -> Any:
        node, state = carry
        left, right = lax.dynamic_slice_in_dim(tree, 2 * node, 2)
        goes_right, state = choose(depth, left, right, state)
        return 2 * node + (goes_right & (right > 0)).astype(jnp.int32), state

    leaves, root = tree.size // 2, jnp.ones_like(state, jnp.int32, shape=())
    return lax.fori_loop(0, leaves.bit_length() - 1, step, (root, state))[0] - leaves


def _reaching(masses: jax.Array, share: jax.Array) -> jax.Array:
    """The first index at which the running sum reaches this share of the total."""

    def choose(_depth: Any, left: jax.Array, _right: Any, need: jax.Array) -> Any:
        return need > left, jnp.where(need > left, need - left, need)

    tree = _tree(masses)
    return _descend(tree, choose, share * tree[1])


def _draw(masses: jax.Array, options: Options) -> jax.Array:
    """Each depth gets random bits of its own, since a float32 has too few for all."""

    def choose(depth: jax.Array, left: jax.Array, right: jax.Array, chances: jax.Array) -> Any:
        return chances[depth] * (left + right) >= left, chances

    key = jax.random.wrap_key_data(jnp.stack(options[-2:]), impl="threefry2x32")
    chances = jax.random.uniform(key, [LARGEST_VOCABULARY.bit_length()], jnp.float32)
    return _descend(_tree(masses), choose, chances)


def _row(logits: jax.Array, words: jax.Array, sorts: bool) -> list[jax.Array]:
    options, n, codes = Options.unpack(words), logits.size, layout.codes(logits)
    top = codes.max()
    best = layout.values(top, logits.dtype)
    exponents = functools.partial(_exponents, best=best, temperature=options.temperature)

    is_likely = exponents(logits) >= jnp.log(jnp.clip(options.min_p, 0, 1))
    cutoff = jnp.where(is_likely, codes, top).min()
    if sorts:
        descending = lax.sort(codes.astype(f"int{8 * logits.dtype.itemsize}"), is_stable=False)[
            ::-1
        ]
        k = jnp.where(options.top_k > 0, jnp.minimum(options.top_k, n), n)
        masses = jnp.exp(exponents(layout.values(descending, logits.dtype)))
        masses = jnp.where(descending >= descending[k - 1], masses, 0)
        last = jnp.where(options.top_p < 1, _reaching(masses, options.top_p), k - 1)
        cutoff = jnp.maximum(cutoff, descending[last].astype(jnp.int32))

    is_greedy = options.temperature <= 0
    drawn = _draw(jnp.where(codes >= cutoff, jnp.exp(exponents(logits)), 0), options)
    token = jnp.where(is_greedy, lax.argmax(codes, 0, jnp.int32), drawn)
    floats = jnp.stack([options.temperature, options.top_p, options.min_p])
    is_valid = ~(jnp.isnan(logits).any() | jnp.isnan(floats).any() | jnp.isneginf(best))
    cutoff = jnp.where(is_greedy, top, cutoff)
    return [jnp.where(is_valid, token, n)[None], jnp.where(is_valid, cutoff, KEEP_ALL)[None]]


def sample(logits: jax.Array, words: jax.Array, *, site: Site, sorts: bool) -> list[jax.Array]:
    rows = functools.partial(_row, sorts=sorts)
    for _ in range(logits.ndim - 1):
        rows = jax.vmap(rows)
    return rows(logits, words)
