"""The fused kernels of moe, on whole numbers where one lost term shows, and on every activation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide

from jax_halfops._moe import api, backward, moe
from jax_halfops._moe.layout import Spec
from jax_halfops._ragged.native import Kernel
from moe import oracle
from moe.whole_numbers import Layer, check, draw, expected, passes, random_layer

pytestmark = [pytest.mark.native, pytest.mark.mma]


@pytest.fixture(
    params=[Kernel.PIPELINED, pytest.param(Kernel.SM90, marks=pytest.mark.gpu)],
    ids=lambda x: x.name.lower(),
)
def kernel(request):
    return request.param


@pytest.fixture(autouse=True)
def _asks_for(kernel, monkeypatch):
    monkeypatch.setattr(api, "Spec", functools.partial(Spec, kernel=kernel))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("arrangement", "transpose"), list(itertools.product(oracle.ARRANGEMENTS, [False, True]))
)
def test_every_arrangement(rng, arrangement, transpose):
    dtype = [BF16, F16][(oracle.ARRANGEMENTS.index(arrangement) + transpose) % 2]
    check(rng, Layer(75, 72, 136, 3, 2, dtype, arrangement, transpose))


@pytest.mark.parametrize("kernel", [Kernel.DIRECT])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_kernels_for_arrays_at_odd_addresses(rng, dtype):
    check(rng, Layer(75, 40, 24, 3, 2, dtype, "pair"))


@pytest.mark.parametrize("kernel", [Kernel.FASTEST])
def test_arrays_at_odd_addresses_reach_those_kernels(rng, host):
    with host.using(misalignment=1):
        check(rng, Layer(75, 40, 24, 3, 2, BF16, "interleaved"))


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    check(rng, random_layer(rng, 100, 100), draws=2)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_random_layers_of_several_tiles(seed):
    rng = np.random.default_rng(seed)
    layer = random_layer(rng, 1, 1)._replace(tokens=int(rng.integers(200, 900)))
    d, h = (8 * int(x) for x in rng.integers(1, 80, 2))
    check(rng, layer._replace(d=d, h=h, count=min(layer.count, 9)), draws=3)


@pytest.mark.parametrize("arrangement", ["interleaved", "pair"])
def test_any_function_follows_a_gathering_product(rng, arrangement):
    check(rng, Layer(75, 72, 40, 3, 2, BF16, arrangement, activation=lambda x: jax.nn.silu(x)))


@pytest.mark.parametrize("transpose", [False, True])
def test_weight_gradients_in_parts(rng, transpose):
    check(rng, Layer(700, 16, 8, 2, 2, BF16, "pair", transpose), draws=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [Layer(9, 12_400, 8, 2, 2), Layer(9, 8, 6_400, 2, 2, F16, "pair")]
)
def test_sums_of_several_runs(rng, layer):
    check(rng, layer)


@pytest.mark.gpu
def test_workers_claim_their_tiles(rng):
    check(rng, Layer(5000, 1032, 1048, 7, 2, BF16, "interleaved"))


def test_a_dropped_token_and_an_unused_expert_spread_no_nan(rng):
    layer = Layer(40, 24, 16, 3, 2, F16, "pair")
    arrays, choices, cotangent = draw(rng, layer)
    choices[:] = rng.choice([0, 2], choices.shape)
    choices[0] = -1
    exact = expected(layer, arrays, choices, cotangent)
    for name, x in [*arrays.items(), ("x", cotangent)]:
        x[0 if name in ("x", "weights") else 1] = np.nan
    oracle.assert_equal(jax.jit(passes(layer))(arrays, choices, cotangent)[0], exact)


def _gpt_oss(gate, up):
    clamped = jnp.where(gate > 7, 7, gate)
    return (
        clamped
        / (1 + jnp.exp(-1.702 * clamped))
        * (jnp.where(abs(up) > 7, 7 * jnp.sign(up), up) + 1)
    )


FORMULAS = {
    "silu": lambda gate, up: gate * jax.nn.sigmoid(gate) * up,
    "gelu": lambda gate, up: (
        gate * jax.nn.sigmoid((8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)) * up
    ),
    "gpt_oss": _gpt_oss,
}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("activation", FORMULAS)
def test_an_activation_and_its_slopes_are_right_to_one_rounding(rng, activation, dtype):
    """The matrices are identities, so the tokens are the pre-activation."""
    z = (5 * rng.standard_normal((64, 16))).astype(dtype)
    z[:4, ::8] = [[7, 7], [8, -7], [2, -9], [0, 1]]
    w_in, w_out = np.eye(16, dtype=dtype)[None], np.eye(8, 16, dtype=dtype)[None]
    layer = functools.partial(moe, activation=activation, implementation="native")

    def both_passes(function, z):
        y, pullback = jax.vjp(function, z)
        return y[:, :8], *pullback(jnp.ones_like(y))

    ours = both_passes(lambda z: layer(z, np.zeros((64, 1), np.int32), None, w_in, w_out), z)
    exact = oracle.in_float64(
        functools.partial(both_passes, lambda z: FORMULAS[activation](z[:, :8], z[:, 8:])), z
    )
    half_ulp = float(jnp.finfo(dtype).eps) / 2
    for x, y in zip(ours, exact, strict=True):
        np.testing.assert_allclose(wide(x), y, rtol=1.05 * half_ulp, atol=2**-19)


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 1), (F16, 2**-20)])
def test_router_weights_and_a_bias_keep_their_float32_digits(dtype, scale):
    """Each has bits that the tokens' dtype lacks, and meets only ones."""
    weights = np.full((300, 1), scale * (1 + 2**-12), F32)
    b_out = np.full((1, 8), scale * (1 + 2**-18), F32)
    x, zeros = np.zeros((300, 8), dtype), np.zeros((1, 8, 8), dtype)

    def layer(weights, b_out):
        choices = np.zeros((300, 1), np.int32)
        return moe(x, choices, weights, zeros, zeros, b_out=b_out, implementation="native")

    of_weights, of_bias = jax.vjp(layer, weights, b_out)[1](np.ones_like(x))
    np.testing.assert_array_equal(of_weights, 8 * b_out[:, :1].repeat(300, 0))
    np.testing.assert_array_equal(of_bias, 300 * weights[:1].repeat(8, 1))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("kernel", [Kernel.FASTEST])
def test_wide_experts_copy_their_rows_for_the_weight_gradients(rng, transpose, monkeypatch):
    monkeypatch.setattr(backward, "_WIDEST_GATHERING", 32)
    check(rng, Layer(31, 264, 32, 2, 2, BF16, "halves", transpose))
