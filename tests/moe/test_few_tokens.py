"""The kernel for few tokens, on whole numbers."""

import functools
import itertools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, wide

from moe import oracle
from moe.whole_numbers import Layer, draw, expected

pytestmark = [pytest.mark.native, pytest.mark.mma]


def check(layer, change=lambda arrays, choices: None, draws=2):
    rng, options = np.random.default_rng(0), {"implementation": "native"}
    options |= {name: getattr(layer, name) for name in ("arrangement", "transpose", "activation")}
    call = jax.jit(functools.partial(oracle.ours, **options))
    for _ in range(draws):
        arrays, choices, cotangent = draw(rng, layer)
        assert "moe_few_tokens" in call.lower(arrays, choices).as_text()
        change(arrays, choices)
        exact = expected(layer, arrays, choices, cotangent)["y"]
        assert np.isfinite(exact).all()
        np.testing.assert_array_equal(wide(call(arrays, choices)), exact, strict=True)


@pytest.mark.parametrize(
    ("arrangement", "transpose"), list(itertools.product(oracle.ARRANGEMENTS, [False, True]))
)
def test_every_arrangement(arrangement, transpose):
    dtype = [BF16, F16][(oracle.ARRANGEMENTS.index(arrangement) + transpose) % 2]
    check(Layer(11, 72, 136, 3, 2, dtype, arrangement, transpose))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("d", [520, 1096])
def test_warps_split_long_sums(d, transpose):
    check(Layer(2, d, 24, 9, 3, transpose=transpose, left_out=("weights",)))


def test_one_expert_may_have_every_choice():
    check(Layer(128, 24, 8, 64, 8), lambda _, choices: choices.fill(5), draws=1)


def test_a_dropped_token_and_an_unused_expert_spread_no_nan():
    def poison(arrays, choices):
        choices[choices == 1], choices[0] = 2, -1
        for name, x in arrays.items():
            x[0 if name in ("x", "weights") else 1] = np.nan

    with np.errstate(invalid="ignore"):
        check(Layer(5, 24, 16, 3, 2, F16, "pair"), poison)


@pytest.mark.gpu
def test_sums_of_several_runs():
    check(Layer(3, 50_000, 8, 2, 2), draws=1)


def test_arrays_at_odd_addresses(host):
    with host.using(misalignment=1):
        check(Layer(5, 40, 24, 3, 2))


def test_a_float32_bias_keeps_its_digits():
    def add_digits(arrays, _):
        arrays["b_out"] = arrays["b_out"].astype(np.float32) * (1 + 2**-8) + 2**-8

    check(Layer(5, 24, 16, 3, 2), add_digits)
