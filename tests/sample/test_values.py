"""What sample and filter_logits promise, and the arguments that they take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide
from scipy import stats

from benchmarks.cases import gpt2
from jax_halfops import filter_logits, sample
from sample import oracle

KEY = jax.random.key(0)
LOGITS = np.random.default_rng(0).standard_normal((3, 50)).astype(F16)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("n", [1, 7, 3001])
def test_the_kept_set_is_that_of_float64(n, dtype, implementation):
    rng, logits = np.random.default_rng(1), np.stack(list(oracle.hard_rows(n, dtype, 1).values()))
    for _ in range(4):
        oracle.check(rng, logits, implementation)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_the_kept_set_of_real_logits_is_that_of_float64(dtype, implementation):
    rng = np.random.default_rng(2)
    logits = np.asarray(gpt2.logits(gpt2.ROWS, gpt2.VOCABULARY)).astype(dtype)
    for _ in range(4):
        oracle.check(rng, logits, implementation)


@pytest.mark.parametrize(
    ("logits", "options", "kept"),
    [
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.49}, [0]),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.51}, [0, 1]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_k": 2, "top_p": 0.5}, [0]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_p": 0.75, "min_p": 0.6}, [0, 1]),
        (np.float32([3, 2, 1]), {"temperature": 0.5, "top_p": 0.8}, [0]),
        (np.array([1, 3, 2], BF16), {"top_p": 0.001}, [1]),
        (np.array([1, 3, 2], BF16), {"top_p": 0}, [1]),
        (np.float32([1, 3, 3]), {"temperature": 0, "top_k": 3}, [1]),
        (np.float32([1, 3, 3]), {"temperature": 1e-60, "top_k": 1}, [1, 2]),
        (np.float32([-0.0, -1, 0]), {"top_k": 1}, [0, 2]),
        (np.float32([1e-45, 3e-45, 0]), {"top_k": 1}, [1]),
        (np.float32([1, np.inf, 2]), {"top_k": 2}, [1, 2]),
        (np.float32([1, np.inf, 2]), {"top_p": 0.999}, [1]),
        (np.float32([0, -900, 2]), {"top_k": 2**40, "top_p": 1, "min_p": 0}, [0, 1, 2]),
    ],
)
def test_known_cases(logits, options, kept, implementation):
    result = filter_logits(logits, **options, implementation=implementation)
    assert np.flatnonzero(wide(result) > -np.inf).tolist() == kept


@pytest.mark.parametrize("temperature", [0, 1e-30, -1])
def test_a_tiny_traced_temperature_gives_the_best_token(temperature, implementation):
    call = functools.partial(sample, KEY, np.float32([1, 2]), implementation=implementation)
    assert call(temperature=jnp.float32(temperature)) == 1


def test_the_only_token_above_minus_infinity_is_drawn(implementation):
    logits = np.append(np.full(128_255, -np.inf), 0).astype(BF16)
    assert sample(KEY, logits, top_p=0.9, implementation=implementation) == 128_255


def test_a_row_with_no_answer_gives_n_and_is_left_as_it_is(implementation):
    logits = np.float32([[1, np.nan, 2], [-np.inf] * 3, [1, 3, 2], [1, 3, 2], [1, 3, 2]])
    options = {
        "temperature": jnp.float32([0, 1, np.nan, 1, 1]),
        "top_p": jnp.float32([0.1, 0.1, 0.1, np.nan, 0.1]),
        "implementation": implementation,
    }
    assert sample(KEY, logits, **options).tolist() == [3, 3, 3, 3, 1]
    np.testing.assert_array_equal(filter_logits(logits, **options)[:4], logits[:4])


def test_options_in_a_jax_array_are_clamped(implementation):
    options = {"top_p": jnp.float32([-1, 2, 2]), "min_p": jnp.float32([0, 2, -1])}
    result = filter_logits(LOGITS, **options, implementation=implementation)
    assert np.isfinite(result).sum(1).tolist() == [1, 1, 50]


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 9, "top_p": 0.95}, {"min_p": 0.02}, {"top_p": 0.8}], ids=str
)
@pytest.mark.parametrize("implementation", ["xla", pytest.param("native", marks=pytest.mark.gpu)])
def test_frequencies_fit_and_a_wrong_temperature_does_not(options, implementation):
    row, count = (
        np.linspace(-4, 1, 24, dtype=F32)[np.random.default_rng(0).permutation(24)],
        400_000,
    )
    call = functools.partial(sample, KEY, np.tile(row, (count, 1)), implementation=implementation)
    keeps = oracle.kept(row, 0.8, **options)
    counts = np.bincount(call(temperature=0.8, **options), minlength=24)
    assert not counts[~keeps].any()

    def fit(temperature):
        expected = count * oracle.probabilities(row, keeps, temperature)
        return stats.chisquare(counts[keeps], expected[keeps]).pvalue

    assert fit(0.8) > 1e-3
    assert fit(0.8 * 1.05) < 1e-6


def test_a_word_reaches_its_place_in_a_tail_of_tiny_tokens(implementation):
    """The tail holds 1% in all. The XLA form's first word picks a block of 512, at this width."""
    logits = np.full((3, 2**18), -17, F32)
    logits[:, 0] = 0
    places = np.array([1000, 130_000, 262_000])
    words = oracle.as_words((1 + places * np.exp(-17)) / (1 + (2**18 - 1) * np.exp(-17)) * 2.0**64)
    tokens = oracle.drawn(logits, oracle.same_options(3), words, implementation)
    np.testing.assert_array_equal(np.asarray(tokens) // 512, places // 512)


def test_tokens_at_infinity_share_all_the_mass(implementation):
    logits = np.tile(np.float32([np.inf, 1e38, np.inf]), (40, 1))
    assert set(sample(KEY, logits, implementation=implementation).tolist()) == {0, 2}


def test_raw_keys_work_like_typed_ones():
    keys = jax.random.split(KEY, 3)
    for key in (KEY, keys):
        raw = np.asarray(jax.random.key_data(key))
        np.testing.assert_array_equal(sample(raw, LOGITS), sample(key, LOGITS))


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_a_row_reads_its_own_key_of_any_generator(generator):
    keys, logits = jax.random.split(jax.random.key(1, impl=generator), 4), np.zeros((4, 999), F32)
    alone = [int(sample(key, logits[0])) for key in keys]
    assert sample(keys, logits).tolist() == jax.vmap(sample)(keys, logits).tolist() == alone
    assert len(set(alone)) == 4


def test_logits_that_are_rounded_in_the_same_program(implementation):
    def greedy(x):
        key = jax.random.key(0)
        return sample(key, x.astype(jnp.bfloat16), temperature=0, implementation=implementation)

    x = np.random.default_rng(0).standard_normal((16, 300), F32)
    np.testing.assert_array_equal(jax.jit(greedy)(x), x.astype(jnp.bfloat16).argmax(-1))


def test_options_broadcast_to_the_rows(implementation):
    logits, options = np.stack([LOGITS, LOGITS]), {"top_k": np.array([[2], [5]], np.uint8)}
    result = filter_logits(logits, **options, temperature=np.ones(3), implementation=implementation)
    assert np.isfinite(result).sum(-1).tolist() == [[2] * 3, [5] * 3]


def test_there_may_be_no_rows(implementation):
    assert sample(KEY, LOGITS[:0], top_p=0.5, implementation=implementation).shape == (0,)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": LOGITS, "logits": KEY}, TypeError, r"call sample\(key, logits\)"),
        ({"key": 0}, TypeError, "key must come from jax.random.key"),
        ({"key": jax.random.split(KEY, 2)}, ValueError, r"jax.random.split\(key, \(3,\)\)"),
        ({"logits": LOGITS.astype(np.int32)}, TypeError, "logits must be float16"),
        ({"logits": LOGITS[:, :0]}, ValueError, "vocabulary must have from 1"),
        ({"logits": 1.0}, ValueError, r"must be \[..., n\]"),
        ({"temperature": -0.1}, ValueError, "temperature must be at least 0"),
        ({"temperature": None}, TypeError, "temperature must be a numeric"),
        ({"temperature": np.float32([1, np.nan, 1])}, ValueError, "at least 0, got nan"),
        ({"top_p": 90}, ValueError, "top_p must be from 0 to 1"),
        ({"top_p": True}, TypeError, "top_p must be real numbers"),
        ({"min_p": np.array(-1, BF16)}, ValueError, "min_p must be from 0 to 1"),
        ({"top_k": 0.9}, TypeError, "top_k must be integers"),
        ({"top_p": np.ones((3, 1))}, ValueError, "top_p .* does not broadcast"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_op(change, error, message):
    with pytest.raises(error, match=f"sample: .*{message}"):
        sample(**{"key": KEY, "logits": LOGITS} | change)
