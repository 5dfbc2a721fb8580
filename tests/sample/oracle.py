"""Which tokens the filters keep, by sorting in float64, and rows that make that hard."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from dot.oracle import BF16, F16, F32, wide

from jax_halfops import filter_logits
from jax_halfops._sample.layout import Options
from jax_halfops._sample.primitive import outcomes

DTYPES = [F16, BF16, F32]
SLACK = 1e-5  # In top_p, in min_p relative to itself, and in the draw.


def shares(row, temperature):
    """Each probability over the best one's."""
    row = wide(row)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(row == row.max(), 1, np.exp((row - row.max()) / float(temperature)))


def kept(row, temperature=1, top_k=0, top_p=1, min_p=0, slack=0):
    """A positive slack keeps more. Tokens at -inf count as dropped."""
    row = wide(row)
    if temperature <= 0:
        return np.arange(len(row)) == row.argmax()
    descending, keeps = np.sort(row)[::-1], row > -np.inf
    if 0 < top_k < len(row):
        keeps &= row >= descending[top_k - 1]
    if top_p < 1 and float(top_p) + slack < 1:
        sums = np.cumsum(shares(descending[: keeps.sum()], temperature))
        keeps &= row >= descending[np.searchsorted(sums, (float(top_p) + slack) * sums[-1])]
    least = float(min_p) * (1 - slack)  # At 1, a share that only rounds to it must not count.
    return keeps & (shares(row, temperature) >= least if least < 1 else row == row.max())


def probabilities(row, keeps, temperature):
    masses = np.where(keeps, shares(row, temperature if temperature > 0 else 1), 0)
    return masses / masses.sum()


def assert_filtered(results, logits, options):
    for i, (result, row) in enumerate(zip(np.asarray(results), logits, strict=True)):
        own = {name: x[i] for name, x in options.items()}
        keeps = wide(result) != -np.inf
        fewest, most = (kept(row, **own, slack=x) for x in (-SLACK, SLACK))
        note = f"row {i} with {own} keeps {keeps.sum()}, for {fewest.sum()} to {most.sum()}"
        assert (keeps >= fewest).all(), note
        assert (keeps <= most).all(), note
        assert result[keeps].tobytes() == row[keeps].tobytes(), note
        if own["temperature"] > 0:
            assert (keeps == (wide(row) >= wide(row[keeps]).min())).all(), note


def hard_rows(n, dtype, seed=0):
    rng = np.random.default_rng([seed, n])
    normal, limits = rng.standard_normal(n), jnp.finfo(dtype)
    few = np.arange(n) == rng.integers(n)
    few |= rng.random(n) < 0.01
    one = np.arange(n) == rng.integers(n)
    rows = {
        "normal": 3 * normal,
        "far from zero": normal - 100,
        "flat": normal / 1000,
        "flat with ties": 10 + normal / 10,
        "constant": np.full(n, -2.5),
        "two values": np.where(normal > 0.5, 1, 0),
        "peaked": normal + 60 * one,
        "a long thin tail": np.where(one, 0, -np.log(n) - 1),
        "mostly -inf": np.where(few, normal, -np.inf),
        "masked by a number": np.where(few, normal, float(limits.min)),
        "flat beside a mask": np.where(one, -1e4, normal / 100),
        "spread wide": 2000 * normal,
        "+inf": np.where(few, np.inf, normal),
        "zeros of both signs": np.where(one, 1, 0 * normal),
        "the largest floats": np.clip(normal, -1, 1) * float(limits.max),
        "ascending": np.linspace(-9, 9, n),
    }
    return {name: row.astype(F32).astype(dtype) for name, row in rows.items()}


def same_options(rows, **given):
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    return {
        name: np.full(rows, x, np.int32 if name == "top_k" else F32)
        for name, x in (off | given).items()
    }


def random_options(rng, rows, n):
    """Each filter is on in about half of the rows."""

    def each(*choices):
        return np.array([choices[i]() for i in rng.integers(len(choices), size=rows)])

    def wide_k():
        return int(np.exp(rng.uniform(0, np.log(n + 1))))

    return {
        "temperature": each(
            *[lambda: np.exp(rng.normal())] * 6, lambda: rng.choice([0, 1e-9, 1e9])
        ).astype(F32),
        "top_k": each(
            lambda: rng.choice([0, -1, n]), lambda: 0, wide_k, lambda: rng.integers(n)
        ).astype(np.int32),
        "top_p": each(lambda: 1, lambda: 1, rng.random, lambda: rng.choice([0, 0.9, 0.999])).astype(
            F32
        ),
        "min_p": each(
            *[lambda: 0] * 3, lambda: rng.random() ** 6, lambda: rng.choice([1e-20, 0.5, 1])
        ).astype(F32),
    }


@functools.partial(jax.jit, static_argnames="implementation")
def filtered(logits, options, implementation):
    return filter_logits(logits, **options, implementation=implementation)


@functools.partial(jax.jit, static_argnames="implementation")
def drawn(logits, options, words, implementation="native"):
    """The tokens for random words of our choice."""
    packed = Options(**options, random_high=words[:, 0], random_low=words[:, 1]).packed()
    return outcomes(logits, packed, sorts=True, draws=True, implementation=implementation)[0][:, 0]


def as_words(numbers):
    return np.array([divmod(int(x), 2**32) for x in numbers], np.uint32)


def assert_drawn(tokens, results, logits, options, words):
    """Each word must fall in its token's stretch of the cumulative distribution."""
    each = zip(
        *jax.device_get((tokens, results)), logits, options["temperature"], words, strict=True
    )
    for i, (token, result, row, temperature, (high, low)) in enumerate(each):
        keeps = wide(result) != -np.inf
        p, chance = probabilities(row, keeps, temperature), high / 2**32 + low / 2**64
        assert p[token] > 0, i
        assert p[:token].sum() - SLACK <= chance <= p[: token + 1].sum() + SLACK, i


def check(rng, logits, implementation="native"):
    options = random_options(rng, *logits.shape)
    results = filtered(logits, options, implementation)
    assert_filtered(results, logits, options)
    if implementation == "native":
        words = rng.integers(2**32, size=(len(logits), 2), dtype=np.uint32)
        assert_drawn(drawn(logits, options, words), results, logits, options, words)
