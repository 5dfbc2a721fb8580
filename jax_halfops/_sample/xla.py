"""sample in plain XLA. It sorts only for top-k and top-p.

Every sum is of integers. XLA's sums of floats would change with the batch, and a running sum would
lose a long tail of tiny tokens. 32 bits are too few for a whole row, so a place in it is found in
two steps: first a block, and then an element of that.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_halfops._core.primitive import Site
from jax_halfops._sample import layout
from jax_halfops._sample.layout import KEEP_ALL, Options

_DIGIT = 2.0**20  # A mass has two digits, and a block's 2^10 of either add up within int32.
_WHOLE = 2.0**30  # What the weights of one step add up to, but for rounding.
_LARGEST = jnp.iinfo(jnp.int32).max


def _exponents(logits: jax.Array, best: jax.Array, temperature: jax.Array) -> jax.Array:
    """The logarithm of each probability over the best one's. Halves cannot overflow."""
    # Through its bits, or XLA may skip the rounding that made it, and none would equal the best.
    logits = layout.values(layout.codes(logits), logits.dtype)
    x, best = logits.astype(jnp.float32), best.astype(jnp.float32)
    limits = jnp.finfo(jnp.float32)
    rate = jnp.clip(2 / temperature, limits.tiny, limits.max)
    return jnp.where(x == best, 0, (x / 2 - best / 2) * rate)


def _digits(shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    high = jnp.floor(shares * _DIGIT)
    return high.astype(jnp.int32), jnp.rint((shares * _DIGIT - high) * _DIGIT).astype(jnp.int32)


def _mass(high: jax.Array, low: jax.Array) -> jax.Array:
    return high.astype(jnp.float32) + low.astype(jnp.float32) / _DIGIT


def _sums(*terms: jax.Array) -> tuple[jax.Array, ...]:
    """Along the last axis. XLA would give separate sums a kernel each."""
    zeros = (np.int32(0),) * len(terms)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), [terms[0].ndim - 1])


def _step(masses: jax.Array, total: jax.Array, goal: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where the running weight first passes the goal, and how far into that item the goal lies."""
    weights = jnp.rint(masses * (_WHOLE / total)).astype(jnp.int32)
    # There are about sqrt(n), so this costs a pass over the row. `cumsum` takes three kernels.
    through = jnp.where(jnp.tri(len(weights), dtype=bool), weights[None], 0).sum(1, jnp.int32)
    goal = jnp.clip(goal.astype(jnp.int32), 0, through[-1] - 1)
    is_short = through <= goal
    before = jnp.where(is_short, through, 0).max()
    weight = jnp.where(is_short, _LARGEST, through).min() - before
    rest = (goal - before).astype(jnp.float32) / weight.astype(jnp.float32)
    return is_short.sum(dtype=jnp.int32), rest * _WHOLE


def _place(
    row: jax.Array, shares: Callable[..., jax.Array], goal: jax.Array, again: jax.Array | None
) -> jax.Array:
    """The index at which the running sum of `shares(row)` passes the goal, out of `_WHOLE`.

    `again` is a new goal within the block. Without it, what is left of the first one serves.
    """
    width = min(1 << row.size.bit_length() // 2, 1024)
    blocks = jnp.pad(row, (0, -row.size % width), constant_values=-jnp.inf).reshape(-1, width)
    high, low = _sums(*_digits(shares(blocks)))
    # The blocks' digits are split again, since there may be 2^13 of each.
    parts = _sums(high >> 13, low >> 13, high & 8191, low & 8191)
    total = _mass(*parts[:2]) * 8192 + _mass(*parts[2:])
    masses = _mass(high, low)
    block, left = _step(masses, total, goal)
    within = _mass(*_digits(shares(blocks[block])))
    return block * width + _step(within, masses[block], left if again is None else again)[0]


def _row(logits: jax.Array, words: jax.Array, sorts: bool, draws: bool) -> list[jax.Array]:
    options, n = Options.unpack(words), logits.size
    narrow = jnp.iinfo(f"int{8 * logits.dtype.itemsize}")
    codes = jnp.where(jnp.isnan(logits), narrow.max, layout.codes(logits))
    order = -lax.sort(-codes.astype(narrow.dtype), is_stable=False) if sorts else None
    top = codes.max() if order is None else order[0].astype(jnp.int32)
    best, is_greedy = layout.values(top, logits.dtype), options.temperature <= 0
    cutoff = jnp.where(is_greedy, top, KEEP_ALL)

    def exponents(x: jax.Array) -> jax.Array:
        return _exponents(x, best, options.temperature)

    def is_likely(x: jax.Array) -> jax.Array:
        return exponents(x) >= jnp.log(jnp.clip(options.min_p, 0, 1))

    def shares(x: jax.Array, lowest: jax.Array) -> jax.Array:
        return jnp.where(layout.codes(x) >= lowest, jnp.exp(exponents(x)), 0)

    if order is not None:
        k = jnp.where(options.top_k > 0, jnp.minimum(options.top_k, n), n)
        kth, goal = order[k - 1].astype(jnp.int32), jnp.clip(options.top_p, 0, 1) * _WHOLE
        last = _place(layout.values(order, logits.dtype), lambda x: shares(x, kth), goal, None)
        cutoff = jnp.maximum(
            cutoff, jnp.where(options.top_p < 1, order[last].astype(jnp.int32), kth)
        )

    if draws:
        goals = (jnp.where(is_greedy, 0, word >> 2) for word in options[-2:])
        token = _place(logits, lambda x: jnp.where(is_likely(x), shares(x, cutoff), 0), *goals)
    else:
        token = jnp.where(is_greedy & (codes == top), lax.iota(jnp.int32, n), n).min()
    cutoff = jnp.maximum(cutoff, jnp.where(is_likely(logits), codes, top).min())
    floats = jnp.stack([options.temperature, options.top_p, options.min_p])
    is_valid = ~((top == narrow.max) | jnp.isnan(floats).any() | jnp.isneginf(best))
    return [jnp.where(is_valid, token, n)[None], jnp.where(is_valid, cutoff, KEEP_ALL)[None]]


def sample(logits: jax.Array, words: jax.Array, *, site: Site, **params: bool) -> list[jax.Array]:
    rows = functools.partial(_row, **params)
    for _ in range(logits.ndim - 1):
        rows = jax.vmap(rows)
    return rows(logits, words)
