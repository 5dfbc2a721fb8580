"""Quantized matrices under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide
from moe import whole_numbers as layers
from ragged import oracle as ragged
from ragged.oracle import IMPLEMENTATIONS

import jax_halfops as ho
from quantized import oracle
from quantized.oracle import AWQ, BY_ROWS, DEEPSEEK, GPT_OSS, KIMI, PLAIN, Storage
from quantized.whole_numbers import Layer, Product

on_each = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
PRODUCT = Product(AWQ, 12, 16, 160, 3, has_bias=True)
LAYER = Layer(layers.Layer(5, 32, 64, 3, 2, BF16, "halves", True), GPT_OSS, AWQ)


def stack(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def member(tree, i):
    return jax.tree.map(lambda x: x[i], tree)


def with_arrays(q, **changed):
    given = {"values": q.values, "scales": q.scales, "zeros": q.zeros} | changed
    return ho.Quantized(format=q.format, **given)


@pytest.mark.parametrize(
    ("mapped", "implementation"),
    [
        *((x, "xla") for x in [(0, 2, 4), (4,), (1,), (3,), (0, 1, 2, 3, 4)]),
        pytest.param((0, 2, 4), "native", marks=[pytest.mark.native, pytest.mark.mma]),
    ],
    ids=str,
)
def test_vmap_of_a_product_gives_each_members(mapped, implementation):
    rng = np.random.default_rng(0)
    draws = [PRODUCT.draw(rng) for _ in range(3)]
    members = [[x if i in mapped else draws[0][i] for i, x in enumerate(each)] for each in draws]
    operands = [x if i in mapped else draws[0][i] for i, x in enumerate(stack(draws))]
    axes = tuple(0 if i in mapped else None for i in range(6))
    call = functools.partial(PRODUCT.run, implementation=implementation)
    results = jax.jit(jax.vmap(call, axes))(*operands)
    for i, each in enumerate(members):
        PRODUCT.assert_exact(member(results, i), *each)


@pytest.mark.parametrize("shares_matrices", [True, False])
def test_vmap_of_a_layer_gives_each_members(shares_matrices):
    rng = np.random.default_rng(0)
    draws = [LAYER.draw(rng) for _ in range(2)]
    operands, axes = stack(draws), 0
    if shares_matrices:
        draws[1] = *draws[0][:2], *draws[1][2:]
        operands, axes = (*draws[0][:2], *operands[2:]), (None, None, 0, 0)
    results = jax.jit(jax.vmap(functools.partial(LAYER.run, implementation=None), axes))(*operands)
    for i, each in enumerate(draws):
        LAYER.assert_exact(member(results, i), *each)


@on_each
def test_scan_takes_a_stack_of_layers(implementation):
    rng = np.random.default_rng(0)
    draws = [LAYER.draw(rng) for _ in range(3)]
    _, results = jax.lax.scan(
        lambda _, x: (None, LAYER.run(*x, implementation)), None, stack(draws)
    )
    for i, each in enumerate(draws):
        LAYER.assert_exact(member(results, i), *each)


@on_each
@pytest.mark.parametrize("case", [PRODUCT, LAYER], ids=["product", "layer"])
def test_an_exported_program_takes_them(case, implementation):
    operands = case.draw(np.random.default_rng(0))
    call = jax.jit(functools.partial(case.run, implementation=implementation))
    exported = jax.export.export(call, disabled_checks=ho.export_checks())(*operands)
    case.assert_exact(jax.export.deserialize(exported.serialize()).call(*operands), *operands)


@on_each
def test_an_exported_product_takes_any_number_of_rows_and_groups(implementation):
    rng, case = np.random.default_rng(0), Product(GPT_OSS, 7, 16, 64, 3)
    shapes = ["m, _", "g, ...", "m, _", None, "g", None]
    types = jax.export.symbolic_args_specs(list(case.draw(rng)), shapes)
    call = jax.jit(functools.partial(case.run, implementation=implementation))
    exported = jax.export.export(call, disabled_checks=ho.export_checks())(*types)
    for each in (case, case._replace(m=200, groups=1)):
        operands = each.draw(rng)
        each.assert_exact(exported.call(*operands), *operands)


@on_each
def test_an_exported_layer_takes_any_number_of_tokens(implementation):
    rng = np.random.default_rng(0)
    arrays, frozen, *_ = operands = LAYER.draw(rng)
    shapes = {name: "t, _" if name in ("x", "weights") else None for name in arrays}
    types = jax.export.symbolic_args_specs(
        operands, (shapes, dict.fromkeys(frozen), "t, _", "t, _")
    )
    call = jax.jit(functools.partial(LAYER.run, implementation=implementation))
    exported = jax.export.export(call, disabled_checks=ho.export_checks())(*types)
    case = LAYER._replace(plain=LAYER.plain._replace(tokens=70))
    operands = case.draw(rng)
    case.assert_exact(exported.call(*operands), *operands)


@pytest.mark.parametrize(
    "storage", [AWQ._replace(scales=F32), DEEPSEEK, BY_ROWS, Storage("int8", (None, 2))], ids=str
)
def test_scales_and_fp8_values_get_their_gradients(storage):
    rng, sizes = np.random.default_rng(0), np.int32([1, 600, 0, 30])
    lhs, q, cotangent, *_ = Product(storage, 640, 136, 160, 3).draw(rng)
    q.scales[1] = np.nan  # Of the group with no rows.

    def call(q):
        return ho.ragged_dot(lhs, q, sizes, group_offset=1, transpose_rhs=True)

    (gradient,) = jax.jit(lambda q: jax.vjp(call, q)[1](cotangent))(q)
    of_weights = ragged.outer(cotangent, lhs, sizes, 3, 1)
    exact = oracle.block_reduce(np.add, storage, of_weights * oracle.unscaled(storage, q))
    np.testing.assert_array_equal(gradient.scales, exact.astype(F32), strict=True)
    if storage.format == "fp8":
        exact = of_weights * storage.per_weight(np.nan_to_num(q.scales), q.shape)
        is_held = abs(exact) <= 448
        np.testing.assert_array_equal(
            wide(gradient.values)[is_held], wide(exact.astype(oracle.FP8))[is_held]
        )


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("wish", [None, "xla"], ids=["cast", "unpacked"])
def test_a_plain_fp8_rhs_gets_its_gradient(transpose, wish):
    case = Product(PLAIN[1], 6, 16, 32, 2, transpose=transpose)
    (lhs, rhs, cotangent, *_), sizes = case.draw(np.random.default_rng(0)), np.int32([2, 4])
    options = {"transpose_rhs": transpose, "implementation": wish}
    _, pullback = jax.vjp(lambda w: ho.ragged_dot(lhs, w, sizes, **options), rhs)
    exact = ragged.outer(*((cotangent, lhs) if transpose else (lhs, cotangent)), sizes, 2)
    ragged.assert_exact(pullback(cotangent), [exact])


@pytest.mark.parametrize("implementation", [None, IMPLEMENTATIONS[1]])
def test_the_fused_steps_give_the_xla_forms_derivatives_in_the_scales(implementation):
    case = LAYER._replace(w_in=KIMI, w_out=BY_ROWS)
    arrays, frozen, choices, dy = case.draw(np.random.default_rng(0))

    @functools.partial(jax.jit, static_argnums=0)
    def both_modes(implementation, *scales):
        def call(*scales):
            matrices = (
                with_arrays(q, scales=x) for q, x in zip(frozen.values(), scales, strict=True)
            )
            options = {"transpose": True, "implementation": implementation}
            return ho.moe(arrays["x"], choices, arrays["weights"], *matrices, **options)

        return jax.jvp(call, scales, scales)[1], *jax.vjp(call, *scales)[1](dy)

    scales = [q.scales for q in frozen.values()]
    for x, y in zip(both_modes(implementation, *scales), both_modes("xla", *scales), strict=True):
        assert y.any()
        np.testing.assert_array_equal(wide(x), wide(y))


def assert_close(results, expected):
    for x, y in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert abs(wide(y)).max() > 0
        np.testing.assert_allclose(wide(x), wide(y), rtol=0, atol=1e-4 * abs(wide(y)).max())


def derivatives(f, primals):
    """Forward mode, reverse mode, a gradient for each token, and both second orders."""

    def loss(primals):
        return jnp.sum(jnp.sin(f(primals)))

    def squares(primals):
        return sum(jnp.sum(x**2) for x in jax.tree.leaves(jax.grad(loss)(primals)))

    each_token = jax.jacrev(lambda x: f(x).sum(1))(primals)
    second = jax.jvp(jax.grad(loss), (primals,), (primals,)), jax.grad(squares)(primals)
    return jax.jvp(f, (primals,), (primals,)), each_token, second


@pytest.mark.parametrize("op", ["ragged_dot", "silu", "tanh"])
def test_every_derivative_is_that_of_the_dequantized_matrices(op):
    rng = np.random.default_rng(0)
    w_in = ho.quantize(rng.standard_normal((2, 16, 32), F32) / 6, "int4", group=16)
    w_out = ho.quantize(rng.standard_normal((2, 32, 8), F32) / 3, "int8")
    primals = [rng.standard_normal((4, 32), F32), w_in.scales, rng.standard_normal((2, 16), F32)]
    primals += [w_out.scales] * (op != "ragged_dot")

    def f(prepare, primals):
        x, scales, bias, *rest = primals
        up = prepare(with_arrays(w_in, scales=scales))
        if op == "ragged_dot":
            return ho.ragged_dot(x, up, np.int32([1, 3]), bias=bias, transpose_rhs=True)
        down, choices = prepare(with_arrays(w_out, scales=rest[0])), np.int32([[0], [1], [1], [0]])
        options = {"activation": jnp.tanh if op == "tanh" else op, "b_in": bias, "transpose": True}
        return ho.moe(x, choices, np.full((4, 1), 0.5, F32), up, down, **options)

    with jax.default_matmul_precision("highest"):
        ours, plain = (
            jax.jit(functools.partial(derivatives, functools.partial(f, prepare)))(primals)
            for prepare in (lambda q: q, ho.Quantized.dequantize)
        )
    assert_close(ours, plain)


@pytest.mark.parametrize("activation", ["silu", jax.nn.relu], ids=["named", "function"])
@pytest.mark.parametrize("storage", [DEEPSEEK, KIMI, Storage("mxfp4", scales=oracle.E8M0)], ids=str)
def test_frozen_matrices_get_no_weight_gradient(storage, activation):
    plain = layers.Layer(5, 32, 64, 3, 2, F16, "pair", True, activation)
    arrays, frozen, choices, _ = Layer(plain, storage, storage).draw(np.random.default_rng(0))

    def loss(x, frozen):
        options = {"activation": activation, "transpose": True}
        return ho.moe(x, choices, arrays["weights"], **frozen, **options).astype(F32).sum()

    def has_one(*wanted):
        gradient = jax.jit(jax.grad(loss, wanted, allow_int=True))
        text = gradient.lower(arrays["x"], frozen).as_text(debug_info=True)
        return "quantized_weight_gradient" in text

    assert not has_one(0)
    if storage.format != "mxfp4":
        assert has_one(0, 1)
    else:
        with pytest.raises(TypeError, match="e8m0fnu scales cannot hold a gradient"):
            has_one(0, 1)
