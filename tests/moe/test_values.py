"""What moe promises of its result and its gradients, and the arguments that it takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, rms, wide
from ragged.oracle import IMPLEMENTATIONS

import jax_halfops as ho
from moe import oracle, whole_numbers

each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def both_passes(*operands, **options):
    layer = functools.partial(oracle.ours, **options)
    return jax.jit(functools.partial(oracle.both_passes, layer))(*operands)


@each_implementation
@pytest.mark.parametrize("seed", range(8))
def test_every_arrangement_is_exact_on_whole_numbers(seed, implementation):
    rng, arrangement = np.random.default_rng(seed), oracle.ARRANGEMENTS[seed % 4]
    d, h, count, k = rng.integers(1, [13, 10, 6, 4])
    tokens = [(9,), (2, 5), ()][seed % 3]
    arrays, *rest = oracle.draw(rng, tokens, d, h, count, k, F16, oracle.signs)
    left_out = [[], ["b_gate", "b_up", "b_out"], ["weights"]][seed // 3]
    arrays = {name: x for name, x in arrays.items() if name not in left_out}
    options = {"arrangement": arrangement, "activation": jax.nn.relu}
    results = both_passes(
        arrays, *rest, transpose=seed >= 4, implementation=implementation, **options
    )
    oracle.assert_equal(results, oracle.expected(arrays, *rest, **options))
    assert all(results[name].dtype == x.dtype for name, x in arrays.items())


@each_implementation
@pytest.mark.parametrize("seed", range(6))
def test_the_named_activations_are_exact_at_any_width(seed, implementation):
    rng = np.random.default_rng(seed)
    layer = whole_numbers.random_layer(rng, 60, 50, alignment=1)
    whole_numbers.check(rng, layer, implementation, draws=3)


@each_implementation
def test_it_is_no_less_accurate_than_the_three_ops(implementation):
    given = oracle.draw(np.random.default_rng(0), (256,), 32, 24, 4, 2, BF16, oracle.normal)

    def three_ops(arrays, choices):
        options = {"implementation": implementation}
        rows, routing = ho.dispatch(arrays["x"], choices, 4, **options)
        dot = functools.partial(ho.ragged_dot, group_sizes=routing.group_sizes, **options)
        gate, up = (dot(rows, arrays[x], bias=arrays[f"b_{x}"]) for x in ("gate", "up"))
        rows = dot(jax.nn.silu(gate) * up, arrays["w_out"], bias=arrays["b_out"])
        return ho.combine(rows, routing, arrays["weights"], **options)

    ours, exact = both_passes(*given, implementation=implementation), oracle.expected(*given)
    theirs = jax.jit(functools.partial(oracle.both_passes, three_ops))(*given)
    errors = [
        [rms(wide(x[name]) - y) / rms(y) for name, y in exact.items()] for x in (ours, theirs)
    ]
    assert max(errors[0]) < 2**-7
    assert np.mean(errors[0]) <= np.mean(errors[1])


@each_implementation
@pytest.mark.parametrize("is_named", [True, False])
def test_a_dropped_token_and_an_unused_expert_spread_no_nan(is_named, implementation):
    arrays, choices, cotangent = oracle.draw_for_relu((7,), 8, 8, 3, 2)
    choices[0], choices[choices == 1] = -1, 3
    exact = oracle.expected(arrays, choices, cotangent, activation=jax.nn.relu)
    for name, x in arrays.items():
        x[0 if name in ("x", "weights") else 1] = np.nan
    relu = functools.partial(oracle.ours, activation=jax.nn.relu)
    layer = functools.partial(
        oracle.with_named_relu if is_named else relu, implementation=implementation
    )
    results = jax.jit(functools.partial(oracle.both_passes, layer))(arrays, choices, cotangent)
    oracle.assert_equal(results, exact)


def activated(z, h, **options):
    """The activation of one pre-activation, which the bias brings in."""
    zeros, w_out = np.zeros((1, h, z.size), F32), np.eye(h, dtype=F32)[None]
    with jax.default_matmul_precision("highest"):
        return ho.moe(np.zeros(h, F32), np.int32([0]), None, zeros, w_out, b_in=z[None], **options)


def test_gpt_oss_clamps_an_interleaved_gate():
    call = functools.partial(activated, activation="gpt_oss", interleaved=True)
    np.testing.assert_allclose(call(np.float32([1, 2, -8, 9]), 2), [2.537387, -7.813e-5], rtol=1e-4)
    slopes = jax.vmap(jax.grad(lambda z: call(z, 1)[0]))(np.float32([[8, 2], [2, -9]]))
    np.testing.assert_allclose(slopes, [[0, 6.99995], [-6.44289, 0]], rtol=1e-5)


def test_a_pair_of_functions_takes_the_gate_and_the_up_projection():
    call = functools.partial(activated, h=1, activation=(jnp.square, lambda up: up + 1))
    value, slopes = jax.value_and_grad(lambda z: call(z)[0])(np.float32([3, 4]))
    assert (value, slopes.tolist()) == (45, [30, 9])


def test_halves_of_an_odd_width_part_in_the_middle():
    y = activated(np.arange(1, 7, dtype=F32), 3)
    np.testing.assert_allclose(y, [2.92423, 8.80797, 17.14633], rtol=1e-5)


def test_a_third_derivative_is_that_of_the_activation():
    def third(function):
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(jax.grad(jax.jacfwd(jax.grad(function))))(F32.type(0.75))

    ours = third(lambda z: activated(z[None], 1)[0])
    np.testing.assert_allclose(ours, third(jax.nn.silu), rtol=1e-5)


def test_router_weights_scale_the_bias_and_get_a_gradient_at_zero():
    def layer(weights, products, bias):
        w_in, w_out = np.ones((2, 1, 1), F32), np.float32(products).reshape(2, 1, 1)
        options = {"activation": lambda z: z, "b_out": np.float32(bias)[:, None]}
        return ho.moe(np.ones(1, F32), np.int32([0, 1]), weights, w_in, w_out, **options)[0]

    assert layer(np.float32([0.25, 0.5]), [2, 4], [10, 20]) == 15
    gradient = jax.grad(lambda w: 2 * layer(w, [3, 5], [0, 0]))(np.float32([0, -0.5]))
    assert gradient.tolist() == [6, 10]


def test_float32_matrices_are_rounded_to_the_tokens_dtype():
    arrays, *rest = oracle.draw(np.random.default_rng(0), (5,), 8, 8, 2, 2, F16, oracle.signs)
    masters = {
        name: arrays[name].astype(F32) * F32.type(1 + 2**-13) for name in ("gate", "up", "w_out")
    }
    results = both_passes(arrays | masters, *rest, activation=jax.nn.relu)
    oracle.assert_equal(results, oracle.expected(arrays, *rest, activation=jax.nn.relu))
    assert (results["y"].dtype, results["w_out"].dtype) == (F16, F32)


@pytest.mark.parametrize(
    "shape", [((0,), 8, 8, 2, 2), ((3,), 8, 0, 2, 2), ((3,), 8, 8, 2, 0)], ids=str
)
def test_a_side_may_be_empty(shape):
    given = oracle.draw(np.random.default_rng(0), *shape, F16, oracle.signs)
    oracle.assert_equal(both_passes(*given, arrangement="pair"), oracle.expected(*given))


def test_a_transpose_of_the_layer_itself_is_refused():
    def layer(x):
        return ho.moe(**VALID | {"x": x, "w_in": PAIR[0]}, activation=lambda z: z)

    with pytest.raises(NotImplementedError, match=r"moe: .*use jax\.vjp"):
        jax.eval_shape(jax.linear_transpose(layer, VALID["x"]), VALID["x"])


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


VALID = {"x": ones(5, 16), "experts": ones(5, 2, dtype=np.int32), "weights": ones(5, 2)}
VALID |= {"w_in": ones(3, 16, 16), "w_out": ones(3, 8, 16)}
PAIR = (ones(3, 16, 8),) * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w_in": ones(3, 16, 12)}, ValueError, "fit no layer"),
        ({"w_in": ones(4, 16, 16)}, ValueError, "fit no layer"),
        ({"w_in": (ones(3, 16, 16),) * 2}, ValueError, "fit no layer"),
        ({"w_in": PAIR * 2}, ValueError, "one array or a pair"),
        ({"w_in": ones(16, 16)}, ValueError, "a matrix for each expert"),
        ({"w_out": ones(3, 16, 8)}, ValueError, "pass transpose=True"),
        ({"transpose": True}, ValueError, "pass transpose=False"),
        ({"w_out": ones(3, 8, 16, dtype=np.int8)}, TypeError, "with their scales"),
        ({"w_in": ones(3, 16, 16, dtype=jnp.float8_e4m3fn)}, TypeError, "with their scales"),
        ({"b_in": (ones(3, 8),) * 2}, ValueError, "arranged like w_in, which is one array"),
        ({"w_in": PAIR, "b_in": ones(3, 16)}, ValueError, "which is a pair"),
        ({"b_in": ones(3, 8)}, ValueError, r"must be \[3,16\]"),
        ({"b_out": ones(16)}, ValueError, r"must be \[3,16\]"),
        ({"w_in": PAIR, "interleaved": True}, ValueError, "interleaved=True needs"),
        ({"w_in": PAIR[0], "interleaved": True}, ValueError, "interleaved=True needs"),
        ({"w_in": PAIR[0], "activation": "gpt_oss"}, ValueError, "needs a gate"),
        ({"w_in": PAIR[0], "activation": (abs, abs)}, ValueError, "needs a gate"),
        ({"activation": "swiglu"}, ValueError, "activation must be 'silu'"),
        ({"activation": jax.nn.glu}, ValueError, "must be elementwise"),
        ({"activation": lambda gate, up: gate * up}, TypeError, r"one array.*a pair \(f, g\)"),
        ({"activation": (abs, jax.lax.mul)}, TypeError, "must take one array"),
        ({"experts": VALID["weights"], "weights": VALID["experts"]}, TypeError, "before their"),
        ({"experts": VALID["experts"][:, 0]}, ValueError, r"experts\[..., None\]"),
        ({"weights": ones(5, 3)}, ValueError, "one weight for each choice"),
        ({"x": ones(5, 16, dtype=np.int32)}, TypeError, "x must be floats"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_op(change, error, message):
    with pytest.raises(error, match=f"moe: .*{message}"):
        ho.moe(**VALID | change)
