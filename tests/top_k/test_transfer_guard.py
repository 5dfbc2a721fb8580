"""Scalar arguments pass under jax.transfer_guard, which still stops NumPy arrays."""

import functools

import jax
import numpy as np
import pytest

import jax_halfops as ho
from top_k.oracle import assert_same, expected

X = np.random.default_rng(0).integers(-8, 8, (4, 4)).astype(np.float16)

eager_or_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eager_or_jitted
@pytest.mark.parametrize("lengths", [3, np.int64(3)], ids=["Python", "NumPy"])
def test_one_length_for_all_rows(wrap, lengths, implementation):
    x = jax.device_put(X)
    call = wrap(functools.partial(ho.top_k, k=2, lengths=lengths, implementation=implementation))
    with jax.transfer_guard("disallow"):
        actual = call(x)
    assert_same(actual, expected(X, 2, lengths=3))


def test_one_length_for_rows_on_several_devices():
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    with jax.transfer_guard("disallow"):
        actual = ho.top_k(x, 2, lengths=3)
    assert_same(actual, expected(X, 2, lengths=3))


def test_another_length_compiles_nothing(caplog):
    x = jax.device_put(X[:3])
    with jax.log_compiles(), jax.transfer_guard("disallow"):
        ho.top_k(x, 3, lengths=3)
        assert "Compiling" in caplog.text
        caplog.clear()
        actual = ho.top_k(x, 3, lengths=1)
        assert "Compiling" not in caplog.text
    assert_same(actual, expected(X[:3], 3, lengths=1))


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda x: ho.batched_dot(x, x, alpha=0.0), 0 * X),
        (lambda x: ho.batched_dot(x, x, np.float16(2), beta=3), X @ X + 6),
        (lambda x: ho.dense(x, x, 0.5), X @ X + 0.5),
        (lambda x: ho.fast_gelu(x, 32.0, gate=2.0), 2 * (X + 32)),
    ],
    ids=["alpha", "c", "dense's bias", "fast_gelu's bias and gate"],
)
def test_scalar_operands(call, wanted):
    x = jax.device_put(X)
    with jax.transfer_guard("disallow"):
        actual = call(x)
    np.testing.assert_array_equal(actual, wanted)


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="jnp.asarray evades the guard")
@pytest.mark.parametrize("name", ["operand", "lengths"])
def test_a_numpy_array_is_still_stopped(name):
    arguments = {"operand": jax.device_put(X), "lengths": 3} | {name: np.arange(4)}
    with jax.transfer_guard("disallow"), pytest.raises(RuntimeError, match="host-to-device"):
        ho.top_k(k=2, **arguments)
