"""ragged_dot under vmap, derivatives of any order, checkpoint, scan and export."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, assert_equal
from jax import lax

import jax_halfops as ho
from ragged import oracle

pytestmark = pytest.mark.parametrize("implementation", oracle.IMPLEMENTATIONS)

M, K, N, GROUPS, BATCH = 12, 8, 16, 3, 2
SIZES = np.int32([5, 0, 4])


def members():
    """Each has lhs, rhs, a cotangent, sizes and an offset."""
    rng = np.random.default_rng(0)
    groups = [(np.int32([2, 5, -1, 4]), np.int32(0)), (np.int32([3, 0, 6, 9]), np.int32(1))]
    return [[*oracle.operands(rng, M, K, N, GROUPS, F16), *each] for each in groups]


def mapped(axes, each=None):
    """The operands of `vmap`, and what each member of it sees."""
    pairs = list(zip(zip(*each or members(), strict=True), axes, strict=True))
    seen = [[x[0 if axis is None else i] for x, axis in pairs] for i in range(BATCH)]
    return [x[0] if axis is None else np.stack(x, axis) for x, axis in pairs], seen


@pytest.mark.parametrize(
    "axes",
    [
        (0, None, 0, None, None),
        (None, 2, 1, None, None),
        (1, None, None, 1, None),
        (None, None, None, None, 0),
        (0, 0, 0, 0, 0),
    ],
)
def test_vmap_of_both_passes_over_any_operands(axes, implementation):
    operands, seen = mapped(axes)
    call = jax.vmap(functools.partial(oracle.both_passes, implementation=implementation), axes)
    expected = zip(*itertools.starmap(oracle.all_three, seen), strict=True)
    oracle.assert_exact(call(*operands), map(np.stack, expected))


def test_shared_weights_get_the_sum_of_the_members_gradients(implementation):
    (lhs, rhs, cotangent, sizes, offsets), seen = mapped((0, None, 0, 0, 0))

    def batch(rhs):
        call = functools.partial(ho.ragged_dot, implementation=implementation)
        return jax.vmap(lambda x, s, o: call(x, rhs, s, group_offset=o))(lhs, sizes, offsets)

    gradient = jax.jit(lambda rhs: jax.vjp(batch, rhs)[1](cotangent))(rhs)
    oracle.assert_exact(gradient, [sum(oracle.all_three(*x)[2] for x in seen)])


@pytest.mark.parametrize(
    "axes",
    [(0, None, 0, None, 0), (0, None, 0, 1, None), (None, 0, 0, None, 0), (0, 0, 0, 0, 0)],
    ids=["both shared", "own biases", "own matrices", "both own"],
)
def test_vmap_with_a_bias(axes, implementation):
    each = [[*x[:3], x[2][:GROUPS], x[3][1:]] for x in members()]
    operands, seen = mapped(axes, each)
    call = functools.partial(oracle.both_passes_with_bias, implementation=implementation)
    expected = zip(*itertools.starmap(oracle.with_bias, seen), strict=True)
    oracle.assert_exact(jax.vmap(call, axes)(*operands), map(np.stack, expected))


@pytest.mark.parametrize("outer", [0, 3])
def test_vmap_nests_and_may_be_empty(outer, implementation):
    rng = np.random.default_rng(0)
    lhs, rhs = oracle.whole(rng, (outer, M, K)), oracle.whole(rng, (2, GROUPS, K, N))
    call = functools.partial(ho.ragged_dot, group_sizes=SIZES, implementation=implementation)
    y = jax.jit(jax.vmap(jax.vmap(call, (None, 0)), (0, None)))(lhs, rhs)
    expected = [oracle.product(x, w, SIZES) for x in lhs for w in rhs]
    oracle.assert_exact([y], [np.reshape(expected, (outer, 2, M, N))])


def dense(lhs, rhs, bias=None):
    """The same function from plain products."""
    spans = oracle.spans(SIZES, M, GROUPS)
    rows = jnp.concatenate(
        [lhs[x] @ rhs[i] + (0 if bias is None else bias[i, None]) for i, x in enumerate(spans)]
    )
    return jnp.pad(rows, [(0, M - len(rows)), (0, 0)])


def derivatives(function, *point):
    """Of orders one to three, in both modes. Float16 holds all their sums exactly."""

    def first(*x):
        y, pullback = jax.vjp(function, *x)
        return pullback(y)

    def second(*x):
        return jax.vjp(first, *x)[1](point)

    tangents = tuple(x[::-1] for x in point)
    return [jax.jvp(each, point, tangents) for each in (function, first, second)]


def test_derivatives_of_any_order(implementation):
    rng = np.random.default_rng(0)
    point = oracle.whole(rng, (M, K), F16, 1), oracle.whole(rng, (GROUPS, K, N), F16, 1)
    point += (oracle.whole(rng, (GROUPS, N), F16, 1),)

    def call(lhs, rhs, bias):
        return ho.ragged_dot(lhs, rhs, SIZES, bias=bias, implementation=implementation)

    ours = jax.jit(functools.partial(derivatives, call))(*point)
    expected = jax.jit(functools.partial(derivatives, dense))(*(x.astype(F32) for x in point))
    jax.tree.map(assert_equal, ours, expected)


def test_derivatives_of_any_order_of_a_vmap(implementation):
    rng = np.random.default_rng(0)
    point = [oracle.whole(rng, (BATCH, *shape), F16, 1) for shape in [(M, K), (GROUPS, K, N)]]
    call = jax.vmap(lambda x, w: ho.ragged_dot(x, w, SIZES, implementation=implementation))
    ours = jax.jit(functools.partial(derivatives, jax.checkpoint(call)))(*point)
    wide = (x.astype(F32) for x in point)
    jax.tree.map(
        assert_equal, ours, jax.jit(functools.partial(derivatives, jax.vmap(dense)))(*wide)
    )


def test_a_scan_of_checkpointed_layers(implementation):
    rng = np.random.default_rng(0)
    x, weights = oracle.whole(rng, (M, K), F16, 1), oracle.whole(rng, (2, GROUPS, K, K), F16, 1)

    def gradients(layer, *operands):
        step = jax.checkpoint(lambda x, w: (layer(x, w), None))
        return jax.grad(lambda *x: lax.scan(step, *x)[0].sum(dtype=F32), (0, 1))(*operands)

    call = functools.partial(ho.ragged_dot, group_sizes=SIZES, implementation=implementation)
    expected = gradients(dense, x.astype(F32), weights.astype(F32))
    jax.tree.map(assert_equal, gradients(call, x, weights), expected)


@pytest.mark.parametrize("result", [BF16, F32])
def test_one_export_serves_any_number_of_rows(result, implementation):
    options = {"implementation": implementation, "preferred_element_type": result}
    (m,) = jax.export.symbolic_shape("m")
    types = [((m, 9), BF16), ((GROUPS, 9, N), BF16), ((m, N), result), ((GROUPS,), np.int32)]
    call = jax.jit(functools.partial(oracle.both_passes, **options))
    export = jax.export.export(call, disabled_checks=ho.export_checks())
    exported = export(*itertools.starmap(jax.ShapeDtypeStruct, types))
    loaded = jax.export.deserialize(exported.serialize())
    for rows in (1, 1100):
        lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), rows, 9, N, GROUPS)
        operands = lhs, rhs, cotangent.astype(result), np.int32([1, 1030, 40])
        oracle.assert_exact(loaded.call(*operands), oracle.all_three(*operands))


def test_one_export_serves_any_batch_of_vmap(implementation):
    axes = (0,) * 5
    operands, seen = mapped(axes)
    call = jax.vmap(functools.partial(oracle.both_passes, implementation=implementation), axes)
    export = jax.export.export(jax.jit(call), disabled_checks=ho.export_checks())
    exported = export(*jax.export.symbolic_args_specs(operands, "b, ..."))
    expected = zip(*itertools.starmap(oracle.all_three, seen), strict=True)
    oracle.assert_exact(exported.call(*operands), map(np.stack, expected))
