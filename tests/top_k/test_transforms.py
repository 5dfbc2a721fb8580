"""top_k under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from lowering import lowered, needs_kernels, targets

import jax_halfops as ho
from jax_halfops._core import extension
from top_k.oracle import assert_same, expected

X = np.random.default_rng(0).standard_normal((4, 6, 20), np.float32)
LENGTHS = np.array([0, 2, 11, 20])


@pytest.fixture
def top_k(implementation):
    return functools.partial(ho.top_k, implementation=implementation)


def picked(x, k, lengths=None):
    """A one for each element that is among its row's k best."""
    mask = np.zeros((*x.shape[:-1], x.shape[-1] + 1), np.float32)
    np.put_along_axis(mask, expected(x, k, lengths=lengths)[1], 1, -1)
    return mask[..., :-1]


def test_with_jit_disabled(top_k):
    with jax.disable_jit():
        assert_same(top_k(X, 3), expected(X, 3))


@pytest.mark.parametrize(("mapped", "axis"), [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)])
def test_vmap_over_any_axis(top_k, mapped, axis):
    call = jax.vmap(lambda x: top_k(x, 3, axis=axis - (axis > mapped)), mapped, mapped)
    assert_same(call(X), expected(X, 3, axis=axis))


def test_nested_vmap_with_lengths_mapped_or_not(top_k):
    def call(x, lengths):
        return top_k(x, 3, lengths=lengths)

    both = jax.vmap(jax.vmap(call, (0, None)))(X, LENGTHS)
    assert_same(both, expected(X, 3, lengths=LENGTHS[:, None]))
    shared = jax.vmap(call, (None, 0))(X[0], LENGTHS)
    assert_same(shared, expected(np.broadcast_to(X[0], X.shape), 3, lengths=LENGTHS[:, None]))
    unmapped = jax.vmap(lambda _: top_k(X, 3), axis_name="i", out_axes=None)(LENGTHS)
    assert_same(unmapped, expected(X, 3))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, jax.vmap])
def test_unsorted_values_get_their_own_gradients(top_k, wrap):
    x = np.random.default_rng(0).standard_normal((3, 3000), np.float32)
    squares = wrap(lambda x: top_k(x, 100, sorted=False)[0] ** 2)
    np.testing.assert_array_equal(jax.grad(lambda x: squares(x).sum())(x), 2 * x * picked(x, 100))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("lengths", [None, LENGTHS[:, None]])
def test_gradients_reach_only_the_winners(top_k, wrap, lengths):
    def loss(x):
        return top_k(x, 3, lengths=lengths)[0].sum()

    np.testing.assert_array_equal(jax.grad(wrap(loss))(X), picked(X, 3, lengths))


def test_tangents_follow_their_elements(top_k):
    tangent = np.arange(X.size, dtype=np.float32).reshape(X.shape)
    _, actual = jax.jvp(lambda x: top_k(x, 2, axis=1, largest=False)[0], (X,), (tangent,))
    indices = expected(X, 2, axis=1, largest=False)[1]
    np.testing.assert_array_equal(actual, np.take_along_axis(tangent, indices, 1))


def test_slots_left_over_have_no_tangent(top_k):
    _, actual = jax.jvp(lambda x: top_k(x, 3, lengths=1)[0], (X[0, 0],), (np.ones(20, np.float32),))
    assert actual.tolist() == [1, 0, 0]


def test_second_derivatives(top_k):
    x = X[0, 0]
    actual = jax.hessian(lambda x: (top_k(x, 4)[0] ** 3).sum())(x)
    np.testing.assert_allclose(actual, np.diag(6 * x * picked(x, 4)), rtol=1e-6)


def test_gradients_through_scan(top_k):
    def loss(xs):
        return jax.lax.scan(lambda total, x: (total + top_k(x, 3)[0].sum(), None), 0.0, xs)[0]

    np.testing.assert_array_equal(jax.grad(loss)(X), picked(X, 3))


def test_as_a_scan_carry_inside_shard_map(top_k):
    mesh = jax.make_mesh((min(jax.device_count(), 4),), ("rows",))

    @jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=P("rows"), check_vma=True)
    def sort_twice(x):
        return jax.lax.scan(lambda x, _: (top_k(x, 20, lengths=20)[0], None), x, length=2)[0]

    x = jax.device_put(X, jax.NamedSharding(mesh, P("rows")))
    np.testing.assert_array_equal(jax.jit(sort_twice)(x), expected(X, 20)[0])


def _with_gradient(x, **options):
    def loss(x):
        values, indices = ho.top_k(x[:-1], 3, **options)
        return values.sum(), (values, indices)

    return jax.grad(loss, has_aux=True)(x)


@pytest.mark.parametrize(
    ("shape", "axis", "lengths"), [("s, 20", -1, None), ("s, 20", -1, 2), ("s, 20, t", 1, "each")]
)
def test_export_with_a_batch_that_may_be_empty(implementation, shape, axis, lengths):
    def row_lengths(x, arange):
        return 2 * arange(x.shape[0] - 1)[:, None] if lengths == "each" else lengths

    def call(x):
        shown = row_lengths(x, jnp.arange)
        return _with_gradient(x, axis=axis, lengths=shown, implementation=chosen)

    # None lowers both forms, and runs the kernels wherever "native" would.
    chosen = None if implementation == "native" else implementation
    platforms = sorted({"cpu", extension.PLATFORM or "cuda"})
    exported = jax.export.export(
        jax.jit(call), platforms=platforms, disabled_checks=ho.export_checks()
    )(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32))
    assert bool(targets(exported.mlir_module())) == (implementation == "native")
    for x in (X.mT, X.mT[:1]):
        x = x if axis == 1 else x[..., 0]
        gradient, results = exported.call(x)
        shown = row_lengths(x, np.arange)
        assert_same(results, expected(x[:-1], 3, axis=axis, lengths=shown))
        winners = np.moveaxis(picked(np.moveaxis(x[:-1], axis, -1), 3, shown), -1, axis)
        np.testing.assert_array_equal(gradient, np.concatenate([winners, 0 * x[:1]]))


@needs_kernels
@pytest.mark.parametrize("accelerated", [False, True])
def test_the_default_exports_a_batch_that_may_be_empty(accelerated):
    select = jax.lax.top_k if accelerated else ho.top_k
    export = jax.export.export(
        jax.jit(lambda x: select(x[:-1], 3)),
        platforms=sorted({"cpu", extension.PLATFORM}),
        disabled_checks=ho.export_checks(),
    )
    ho.accelerate_top_k(accelerated)
    try:
        exported = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("s, 20"), np.float32))
    finally:
        ho.accelerate_top_k(False)
    assert targets(exported.mlir_module()) == ["jax_halfops_top_k_v2"]
    assert_same(exported.call(X[0]), expected(X[0, :-1], 3))


@needs_kernels
@pytest.mark.parametrize("implementation", [None, "native", "xla"])
def test_a_nested_vmap_lowers_to_one_custom_call(implementation):
    call = jax.vmap(jax.vmap(lambda x: ho.top_k(x, 3, implementation=implementation)), 1)
    text = lowered(call, jnp.float16(X))
    assert targets(text) == ["jax_halfops_top_k_v2"] * (implementation != "xla")
    assert "while" not in text
