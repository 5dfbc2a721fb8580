"""moe under JAX's transformations, on whole numbers, and what it keeps for the backward pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F32
from jax import lax
from ragged.oracle import IMPLEMENTATIONS

import jax_halfops as ho
from moe import oracle

pytestmark = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)

BY_LOOP = functools.partial(oracle.by_loop, activation=jax.nn.relu)


LAYERS = {
    "named": oracle.with_named_relu,
    "function": functools.partial(oracle.ours, activation=jax.nn.relu),
}
only_functions = pytest.mark.parametrize("kind", ["function"])


@pytest.fixture(params=LAYERS)
def kind(request):
    return request.param


@pytest.fixture
def layer(kind, implementation):
    return functools.partial(LAYERS[kind], implementation=implementation)


def draw(tokens):
    return oracle.draw_for_relu(tokens, 8, 8, 2, 2)


def assert_same(program, layer, *operands):
    exact = oracle.in_float64(functools.partial(program, BY_LOOP), *operands)
    oracle.assert_equal(jax.jit(functools.partial(program, layer))(*operands), exact)


@pytest.mark.parametrize("activation", ["silu", jax.nn.relu], ids=LAYERS)
def test_the_backward_pass_gets_only_the_operands_the_routing_and_the_pre_activation(
    activation,
    implementation,
):
    tokens, d, h, k = 512, 64, 16, 4
    shapes = [(tokens, d), (tokens, k), (8, d, 2 * h), (8, h, d), (8, d)]
    operands = list(map(jax.ShapeDtypeStruct, shapes, [BF16, F32, F32, BF16, BF16]))

    def layer(x, weights, w_in, w_out, b_out):
        choices = jnp.zeros((tokens, k), jnp.int32)
        options = {"activation": activation, "implementation": implementation}
        return ho.moe(x, choices, weights, w_in, w_out, b_out=b_out, **options)

    kept = jax.tree.leaves(jax.eval_shape(lambda *x: jax.vjp(layer, *x)[1], *operands))
    floats = {(x.shape, x.dtype) for x in kept if x.dtype != np.int32}
    assert floats - {(x.shape, x.dtype) for x in operands} == {((tokens * k, 2 * h), BF16)}
    assert all(x.size <= tokens * k for x in kept if x.dtype == np.int32)


def test_forward_mode_and_second_derivatives(layer):
    def program(layer, arrays, choices, cotangent):
        def first(arrays):
            return oracle.both_passes(layer, arrays, choices, cotangent)

        return jax.jvp(first, (arrays,), (jax.tree.map(lambda x: x[::-1], arrays),))

    assert_same(program, layer, *draw((5,)))


def test_a_batch_shares_its_experts(layer):
    def program(layer, arrays, *rest):
        axes = {name: 0 if name in ("x", "weights") else None for name in arrays}
        return oracle.both_passes(jax.vmap(layer, (axes, 0)), arrays, *rest)

    assert_same(program, layer, *draw((2, 3)))


def test_gradients_of_each_example(layer):
    def program(layer, arrays, *rest):
        axes = {name: 0 if name in ("x", "weights") else None for name in arrays}
        return jax.vmap(functools.partial(oracle.both_passes, layer), (axes, 0, 0))(arrays, *rest)

    assert_same(program, layer, *draw((2, 3)))


@pytest.mark.parametrize("mapped", ["weights", "w_out"])
def test_a_batch_of_one_operand(layer, mapped):
    def program(layer, arrays, choices, cotangent):
        def batch(arrays, choices):
            stack = jnp.stack([arrays[mapped], arrays[mapped][::-1]], 1)
            return jax.vmap(lambda x: layer(arrays | {mapped: x}, choices), 1)(stack)

        return oracle.both_passes(batch, arrays, choices, jnp.stack([cotangent, cotangent[::-1]]))

    assert_same(program, layer, *draw((5,)))


def test_reverse_mode_twice(layer):
    def program(layer, arrays, choices, cotangent):
        def of_x(arrays, choices):
            return oracle.both_passes(layer, arrays, choices, cotangent)["x"]

        return oracle.both_passes(of_x, arrays, choices, cotangent)

    assert_same(program, layer, *draw((5,)))


@pytest.mark.parametrize("kind", ["named"])
def test_the_backward_pass_can_be_transposed(layer):
    def program(layer, arrays, choices, cotangent):
        _, pullback = jax.vjp(lambda arrays: layer(arrays, choices), arrays)
        return jax.linear_transpose(pullback, cotangent)((jax.tree.map(lambda x: x[::-1], arrays),))

    assert_same(program, layer, *draw((5,)))


@only_functions
def test_an_activation_may_close_over_a_parameter(layer):
    def program(layer, arrays, *rest):
        def leaky(arrays, choices):
            def activation(z):
                return jnp.where(z > 0, z, arrays["slope"].astype(z.dtype) * z)

            return layer(arrays, choices, activation=activation)

        return oracle.both_passes(leaky, arrays, *rest)

    arrays, *rest = draw((5,))
    assert_same(program, layer, arrays | {"slope": np.float32(-1)}, *rest)


@only_functions
def test_an_activation_keeps_the_value_of_a_loop_variable(layer):
    def program(layer, arrays, choices, cotangent):
        def stack(arrays, choices):
            results = []
            for slope in (1, -2):

                def scaled(z):
                    return slope * z  # noqa: B023

                results.append(layer(arrays, choices, activation=lambda z: scaled(z)))
            return sum(results)

        return oracle.both_passes(stack, arrays, choices, cotangent)

    assert_same(program, layer, *draw((5,)))


@only_functions
def test_an_activation_may_be_unhashable_and_change_between_calls(layer):
    @dataclasses.dataclass
    class Scale:
        factor: float

        def __call__(self, z):
            return self.factor * z

    (arrays, choices, _), scale = draw((5,)), Scale(1)
    for scale.factor in (1, -2):
        exact = oracle.in_float64(functools.partial(BY_LOOP, activation=scale), arrays, choices)
        oracle.assert_equal(layer(arrays, choices, activation=scale), exact)


def test_a_scan_over_checkpointed_layers(layer):
    def program(layer, arrays, *rest):
        def stack(arrays, choices):
            def step(total, own):
                return total + layer(own, choices), None

            stacked = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), arrays)
            return lax.scan(jax.checkpoint(step), arrays["x"], stacked)[0]

        return oracle.both_passes(stack, arrays, *rest)

    assert_same(program, layer, *draw((5,)))


def test_one_export_serves_any_number_of_tokens(layer):
    arrays, choices, _ = draw((5,))
    specs = {name: "t, ..." if name in ("x", "weights") else None for name in arrays}
    types = jax.export.symbolic_args_specs((arrays, choices), (specs, "t, ..."))
    exported = jax.export.export(jax.jit(layer), disabled_checks=ho.export_checks())(*types)
    for tokens in (1, 70):
        given = draw((tokens,))[:2]
        oracle.assert_equal(exported.call(*given), oracle.in_float64(BY_LOOP, *given))
