"""dot_general through the hooks of Flax's layers, against the same layers without it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F32, normal, rms, wide
from jax import P
from jax.sharding import AxisType
from libraries import import_nnx
from lowering import lowered

import jax_halfops as ho


def linen(name, dot, dtype, **options):
    """A layer as a function of its parameters and input, and how to make those parameters."""
    import flax.linen as nn  # Late, so that collecting other tests does not load Flax.

    layer = {
        "dense": functools.partial(nn.Dense, 24, dot_general=dot),
        "general": functools.partial(nn.DenseGeneral, (3, 8), dot_general=dot),
        "attention": functools.partial(
            nn.MultiHeadDotProductAttention,
            2,
            qkv_dot_general=dot,
            out_dot_general=dot,
            attention_fn=lambda q, k, v, precision: nn.dot_product_attention(
                q, k, v, precision=precision, einsum_dot_general=dot
            ),
        ),
    }[name](dtype=dtype, **options)
    return layer.apply, functools.partial(layer.init, jax.random.key(0))


def nnx(name, dot, dtype, out_sharding=None, **options):
    nnx = import_nnx()
    einsum = functools.partial(jnp.einsum, _dot_general=dot)
    layer = {
        "dense": functools.partial(nnx.Linear, 16, 24, dot_general=dot),
        "general": functools.partial(nnx.LinearGeneral, 16, (3, 8), dot_general=dot),
        "einsum": functools.partial(nnx.Einsum, "btd,dhe->bthe", (16, 3, 8), einsum_op=einsum),
        "attention": functools.partial(
            nnx.MultiHeadAttention, 2, 16, decode=False, qkv_dot_general=dot, out_dot_general=dot
        ),
    }[name](dtype=dtype, rngs=nnx.Rngs(0), **options)
    graph, state = nnx.split(layer)
    placement = {"out_sharding": out_sharding} if out_sharding else {}
    return lambda state, x: nnx.merge(graph, state)(x, **placement), lambda _: state


LAYERS = [(api, name) for api in (linen, nnx) for name in ("dense", "general", "attention")]
LAYERS.append((nnx, "einsum"))


@pytest.fixture(autouse=True)
def _promotion_as_flax_needs():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def both_passes(apply, parameters, x):
    result, pull = jax.vjp(apply, parameters, x)
    return jax.tree.leaves((result, pull(normal(result.shape, result.dtype, 1))))


@pytest.mark.parametrize(("api", "name"), LAYERS)
@pytest.mark.parametrize("choice", [None, pytest.param("native", marks=pytest.mark.gpu)])
def test_values_and_gradients_are_as_near_to_float32_as_the_stock_ones(api, name, choice):
    x, dot = normal((4, 9, 16), BF16), functools.partial(ho.dot_general, implementation=choice)
    exact, initial = api(name, jax.lax.dot_general, F32, precision="highest")
    parameters = initial(x)
    runs = [exact, api(name, dot, BF16)[0], api(name, jax.lax.dot_general, BF16)[0]]
    runs = [jax.jit(functools.partial(both_passes, each)) for each in runs]
    assert "halfops" in str(jax.make_jaxpr(runs[1])(parameters, x))
    results = [each(parameters, x) for each in runs]
    assert [x.dtype for x in results[1]] == [x.dtype for x in results[2]]
    wanted, ours, stock = (np.concatenate([wide(x).ravel() for x in each]) for each in results)
    assert rms(ours - wanted) <= 1.1 * rms(stock - wanted) < 0.02 * rms(wanted)


@pytest.mark.parametrize(("api", "name"), LAYERS)
def test_the_precision_reaches_the_products_that_it_does_in_the_stock_layer(api, name):
    def precisions(dot):
        x, (apply, initial) = normal((4, 9, 16), F32), api(name, dot, F32, precision="highest")
        text = lowered(functools.partial(both_passes, apply), initial(x), x, platform="cpu")
        return set(re.findall(r"hlo.dot_general.*precision = \[(.*?)]", text))

    assert "HIGHEST, HIGHEST" in precisions(ho.dot_general) == precisions(jax.lax.dot_general)


@pytest.mark.parametrize("out", [P("a", None, None), P(None, None, "a")])
def test_a_layer_shards_its_result_as_it_is_asked(out):
    with jax.set_mesh(
        jax.make_mesh((4,), ("a",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        x = jax.device_put(normal((4, 9, 16), F32), P("a"))
        layers = [nnx("dense", f, F32, out) for f in (ho.dot_general, jax.lax.dot_general)]
        ours, stock = (jax.jit(apply)(initial(x), x) for apply, initial in layers)
    assert jax.typeof(ours).sharding.spec == out
    np.testing.assert_allclose(ours, stock, atol=1e-5)
