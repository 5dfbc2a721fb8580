"""sample and filter_logits under vmap, loops, derivatives, sharding and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F32
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from sharding import hlo

import jax_halfops as ho
from jax_halfops import filter_logits, sample
from sample import oracle

ROWS, N = 8, 1200
KEYS = jax.random.split(jax.random.key(0), ROWS)
LOGITS = np.random.default_rng(0).standard_normal((ROWS, N)).astype(BF16)
OPTIONS = oracle.random_options(np.random.default_rng(0), ROWS, N)


def both(keys, logits, options, implementation):
    options = options | {"implementation": implementation}
    return sample(keys, logits, **options), filter_logits(logits, **options).astype(F32)


def assert_same(results, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(results), jax.device_get(expected))


def test_a_rows_token_is_the_same_alone_in_any_batch_under_vmap_and_in_a_loop(implementation):
    call, operands = (
        jax.jit(functools.partial(both, implementation=implementation)),
        (KEYS, LOGITS, OPTIONS),
    )
    expected = call(*operands)
    assert len(set(expected[0].tolist())) > ROWS // 2
    assert_same(jax.vmap(call)(*operands), expected)
    assert_same(lax.map(lambda row: call(*row), operands), expected)
    for change in [lambda x: x[3], lambda x: x[::-1], lambda x: x.reshape(2, 4, *x.shape[1:])]:
        assert_same(call(*jax.tree.map(change, operands)), jax.tree.map(change, expected))


def test_vmap_over_keys_or_options_alone(implementation):
    call = functools.partial(both, implementation=implementation)
    expected = call(KEYS, np.tile(LOGITS[0], (ROWS, 1)), OPTIONS)
    assert_same(jax.vmap(call, (0, None, 0))(KEYS, LOGITS[0], OPTIONS), expected)


def test_a_while_loop_ends_on_a_token(implementation):
    def step(state):
        count, _ = state
        logits = jnp.where(count == 5, jnp.float32([0, 50]), jnp.float32([50, 0]))
        return count + 1, sample(KEYS[count], logits, top_p=0.9, implementation=implementation)

    assert lax.while_loop(lambda state: state[1] == 0, step, (0, jnp.int32(0)))[0] == 6


def test_gradients_reach_the_kept_logits_alone(implementation):
    def loss(logits, p):
        filtered = filter_logits(logits, top_p=p, implementation=implementation)
        token = sample(KEYS[0], logits, top_p=p, implementation=implementation)
        return jnp.exp(filtered).sum() + token.astype(F32)

    logits = np.log(np.float32([0.2, 0.5, 0.3]))
    gradients = jax.grad(loss, (0, 1))(logits, 0.7)
    np.testing.assert_allclose(gradients[0], [0, 0.5, 0.3], rtol=1e-6)
    assert gradients[1] == 0


@pytest.mark.parametrize("implementation", ["xla", pytest.param("native", marks=pytest.mark.host)])
@pytest.mark.parametrize("kind", ["explicit", "auto", "manual"])
@pytest.mark.parametrize("vocabulary", [None, "v"])
def test_a_sharded_batch_stays_on_its_devices(kind, vocabulary, implementation):
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * 2
    mesh = jax.make_mesh((4, 2), ("b", "v"), types, devices=jax.devices("cpu"))
    call = functools.partial(both, implementation=implementation)
    expected = call(*jax.device_put((KEYS, LOGITS, OPTIONS), jax.devices("cpu")[0]))
    if kind == "manual":
        call = jax.shard_map(call, mesh=mesh, out_specs=P("b"), axis_names={"b"})
    keys, options = jax.device_put((KEYS, OPTIONS), NamedSharding(mesh, P("b")))
    operands = keys, jax.device_put(LOGITS, NamedSharding(mesh, P("b", vocabulary))), options
    compiled = jax.jit(call).lower(*operands).compile()
    assert_same(compiled(*operands), expected)
    assert vocabulary or not hlo.collectives(compiled)


@pytest.mark.parametrize("one_key", [True, False])
def test_one_export_serves_any_batch(one_key, implementation):
    def call(words, logits, options):
        return both(words[0] if one_key else words, logits, options, implementation)

    operands = jax.random.key_data(KEYS), LOGITS, OPTIONS
    specs = jax.export.symbolic_args_specs(operands, "b, ...")
    exported = jax.export.export(jax.jit(call), disabled_checks=ho.export_checks())(*specs)
    loaded = jax.export.deserialize(exported.serialize())
    for rows in (1, 5):
        some = jax.tree.map(lambda x, rows=rows: x[:rows], operands)
        assert_same(loaded.call(*some), call(*some))
