"""Each method of ragged_dot's XLA form, whichever the estimates would choose."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide

import jax_halfops as ho
from jax_halfops._ragged import cost, members, tiled
from ragged import oracle

# The method, then for tiles their height and the scratch of a step.
METHODS = [
    ("masked",),
    ("all_groups",),
    ("tiled", 1),
    ("tiled", 16),
    ("tiled", 4, 4000),
    ("tiled", 8, 7000),
]


@pytest.fixture(params=METHODS, ids=str)
def both_passes(request, monkeypatch):
    method, *settings = request.param
    for_gradient = "masked" if method == "all_groups" else method
    monkeypatch.setattr(
        cost, "xla_methods_us", lambda w: {for_gradient if w.is_gradient else method: 0}
    )
    if settings:
        monkeypatch.setattr(cost, "tile_height", lambda _: settings[0])
    if settings[1:]:
        monkeypatch.setattr(tiled, "_STEP_BYTES", settings[1])
    jax.clear_caches()
    call = functools.partial(oracle.both_passes_with_bias, implementation="xla")
    yield jax.jit(call, compiler_options={"xla_gpu_autotune_level": 0})  # It compiles far sooner.
    jax.clear_caches()


def test_any_sizes_give_exact_sums_and_keep_a_nan_in_its_group(both_passes):
    rng = np.random.default_rng(0)
    lhs, rhs, cotangent = operands = oracle.operands(rng, 61, 9, 14, 6, F16)
    bias = oracle.biases_of_three_kinds(rng, rhs)[0]
    for i in range(60):
        if i == 30:
            lhs[7, 2] = cotangent[40, 1] = rhs[1, 0, 0] = bias[2, 3] = np.nan
            rhs[4, 3, 5] = lhs[55, 0] = np.inf
        given = *operands, bias, oracle.random_sizes(rng, 61, 8), np.int32(rng.integers(3))
        with np.errstate(invalid="ignore"):
            oracle.assert_exact(both_passes(*given), oracle.with_bias(*given))


@pytest.mark.parametrize("method", ["masked", "all_groups", "sorted"])
def test_each_way_to_run_a_vmap_is_exact_and_keeps_a_nan_in_its_member(method, monkeypatch):
    mapped = mock.Mock(side_effect=lambda w, _: {"masked" if w.is_gradient else method: 0})
    monkeypatch.setattr(members, "beat_sorting", lambda *_, **__: method != "sorted")
    monkeypatch.setattr(members, "_methods_us", mapped)
    jax.clear_caches()
    rng = np.random.default_rng(0)
    each = [oracle.operands(rng, 37, 9, 14, 5, F16) for _ in range(3)]
    lhs, rhs, cotangent = map(np.stack, zip(*each, strict=True))
    call = jax.jit(jax.vmap(functools.partial(oracle.both_passes, implementation="xla")))
    for i in range(40):
        if i == 20:
            lhs[0, 7, 2] = cotangent[2, 30, 1] = np.nan
            rhs[1, 4, 3, 5] = lhs[2, 36, 0] = np.inf
        sizes = np.stack([oracle.random_sizes(rng, 37, 7) for _ in range(3)])
        given = lhs, rhs, cotangent, sizes, rng.integers(3, size=3, dtype=np.int32)
        with np.errstate(invalid="ignore"):
            expected = zip(*map(oracle.all_three, *given), strict=True)
            oracle.assert_exact(call(*given), map(np.stack, expected))
    assert mapped.called == (method != "sorted")
    jax.clear_caches()


def test_integers_with_a_bias(both_passes):
    rng = np.random.default_rng(0)
    lhs, rhs, cotangent = oracle.operands(rng, 20, 5, 6, 3, np.int8)
    options = {"preferred_element_type": "int32", "implementation": "xla"}
    y = ho.ragged_dot(lhs, rhs, np.int32([4, 0, 13]), bias=cotangent[:3], **options)
    oracle.assert_exact([y], oracle.with_bias(lhs, rhs, cotangent, cotangent[:3], [4, 0, 13])[:1])


def test_hundreds_of_groups():
    rng = np.random.default_rng(0)
    given = *oracle.operands(rng, 3000, 16, 16, 700), oracle.random_sizes(rng, 3000, 700)
    oracle.assert_exact(oracle.both_passes(*given, implementation="xla"), oracle.all_three(*given))


@pytest.mark.gpu
def test_sums_that_are_cut_for_the_tensor_cores_keep_every_term(both_passes, monkeypatch):
    monkeypatch.setattr(cost, "LONGEST_RUN", 64)
    rng = np.random.default_rng(0)
    lhs, rhs, cotangent = oracle.operands(rng, 150, 130, 70, 2)
    given = lhs, rhs, cotangent, cotangent[:2], np.int32([100, 45])
    oracle.assert_exact(both_passes(*given), oracle.with_bias(*given))


@pytest.mark.parametrize("groups", [1, 40])
def test_a_long_sum_of_one_sign_is_within_its_bound(groups):
    x = np.random.default_rng(0).random((2**20, 16), np.float32).astype(BF16)
    sizes, options = np.int32([2**20] + [0] * (groups - 1)), {"implementation": "xla"}
    ones, zeros = np.ones((2**20, 2), BF16), np.zeros((groups, 16), F32)
    rhs = np.ones((groups, 2, 16), BF16)
    sums = oracle.both_passes_with_bias(ones, rhs, x, zeros, sizes, **options)[3]
    np.testing.assert_allclose(sums[0], wide(x).sum(0), rtol=2**-11)
