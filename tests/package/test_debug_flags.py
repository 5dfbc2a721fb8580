"""jax.debug_nans, jax.debug_infs and checkify see our results, as they do JAX's own."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jax_halfops as ho


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("kind", "a", "b"), [("nan", np.inf, 0), ("inf", 256, 256)])
def test_an_invalid_result_is_reported(kind, a, b, transform, implementation):
    dot = transform(functools.partial(ho.batched_dot, implementation=implementation))
    ones = np.ones((8, 8), np.float16)
    with getattr(jax, f"debug_{kind}s")(True):
        np.testing.assert_array_equal(dot(ones, ones), 8 * ones)
        with pytest.raises(FloatingPointError, match=rf"\({kind}\).*batched_dot"):
            dot(a * ones, b * ones)


@pytest.mark.parametrize(
    "op",
    [
        ho.batched_dot,
        ho.dense,
        functools.partial(ho.dense, activation="gelu"),
        lambda x, gate, **options: ho.fast_gelu(x, gate=gate, **options),
        lambda x, w, **options: ho.ragged_dot(x, w[None], np.array([8]), **options),
        lambda x, w, **options: ho.combine(*ho.dispatch(x, np.eye(8, dtype=int), 2), w, **options),
    ],
    ids=["batched_dot", "dense", "dense and gelu", "fast_gelu", "ragged_dot", "combine"],
)
def test_checkify_reports_a_nan(op, implementation):
    function = functools.partial(op, implementation=implementation)
    checked = jax.jit(checkify.checkify(function, checkify.nan_checks))
    ones = np.ones((8, 8), np.float16)
    assert checked(ones, ones)[0].get() is None
    assert "nan generated" in checked(np.inf * ones, 0 * ones)[0].get()


def test_checkify_reports_a_nan_in_the_gradient_of_moe():
    def gradient(x, w):
        def loss(x):
            return ho.moe(x, np.zeros((8, 1), np.int32), None, w, w).sum()

        return jax.grad(loss)(x)

    checked = jax.jit(checkify.checkify(gradient, checkify.nan_checks))
    x, w = np.ones((8, 8), np.float16), np.ones((1, 8, 8), np.float16)
    with jax.default_device(jax.devices("cpu")[0]):
        assert checked(x, w)[0].get() is None
        assert "nan generated" in checked(np.inf * x, 0 * w)[0].get()
