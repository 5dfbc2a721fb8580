"""dot_general under JAX's transformations, and on eight devices."""

import functools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F32, assert_equal, integers, wide
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from sharding import hlo

import jax_halfops as ho

LAYER = (((2,), (0,)), ((), ()))
layer = functools.partial(ho.dot_general, dimension_numbers=LAYER)


def expected(x, w):
    return np.tensordot(wide(x), wide(w), 1)


def test_vmap_takes_any_axis():
    x, w = integers((2, 3, 4, 5), BF16), integers((5, 6, 7, 3), BF16)
    result = jax.vmap(layer, (1, 3))(x, w)
    assert_equal(result, [expected(x[:, i], w[..., i]) for i in range(3)])


def test_second_derivatives_are_those_of_lax():
    x, w = integers((2, 3, 4), F32), integers((4, 2, 2), F32)
    ours, theirs = (
        jax.hessian(lambda w, f=f: (f(x, w, LAYER, "highest") ** 2).sum())(w)
        for f in (ho.dot_general, lax.dot_general)
    )
    assert_equal(ours, theirs)


def test_an_export_takes_any_batch_and_length():
    x, w = integers((2, 3, 4), BF16), integers((4, 5, 6), BF16)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4"), BF16)
    exported = jax.export.export(jax.jit(layer), disabled_checks=ho.export_checks())(rows, w)
    assert_equal(exported.call(x, w), expected(x, w))


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("x", "w", "out", "is_ours"),
    [
        (P("a"), P(), None, True),
        (P("a"), P(None, "b"), None, True),
        (P("a"), P(None, "b"), P("a", None, "b"), True),
        (P("a", "b"), P(), None, False),
        (P(), P(None, None, "b"), None, False),
        (P("a"), P("a"), P("a"), False),
        (P("a"), P(None, "a"), P("a"), False),
        (P(None, None, "b"), P("b"), P(None, "b"), False),
        (P(), P(), P("a"), False),
    ],
)
def test_shardings_values_and_traffic_are_those_of_lax(kind, x, w, out, is_ours):
    mesh, is_explicit = mesh_of(kind), kind == AxisType.Explicit
    arrays = integers((4, 8, 8), F32), integers((8, 4, 4), F32)
    operands = jax.device_put(arrays, (NamedSharding(mesh, x), NamedSharding(mesh, w)))

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(f, *operands):
        call = functools.partial(
            f, dimension_numbers=LAYER, out_sharding=out if is_explicit else None
        )
        result, pull = jax.vjp(call, *operands)
        return result, *pull(result)

    with jax.set_mesh(mesh):
        traced = [both_passes.trace(f, *operands) for f in (ho.dot_general, lax.dot_general)]
        compiled = [x.lower().compile() for x in traced]
    assert ("halfops" in str(traced[0].jaxpr)) == (is_ours and is_explicit)
    for ours, theirs in zip(*(x(*operands) for x in compiled), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert_equal(ours, theirs)
    ours, theirs = (sum(x.bytes for x in hlo.collectives(each)) for each in compiled)
    assert ours <= theirs


def test_sharded_operands_need_no_mesh_in_context():
    mesh, (x, w) = mesh_of(AxisType.Explicit), (integers((4, 8, 8), F32), integers((8, 4, 4), F32))
    result = layer(*jax.device_put((x, w), (NamedSharding(mesh, P("a")), NamedSharding(mesh, P()))))
    assert jax.typeof(result).sharding.spec == P("a", None, None, None)
    assert_equal(result, expected(x, w))


def test_shard_map_runs_it_on_the_shards():
    mesh, (x, w) = mesh_of(AxisType.Auto), (integers((4, 8, 8), F32), integers((8, 4, 4), F32))
    specs = {"in_specs": (P("a"), P(None, "b")), "out_specs": P("a", None, "b")}
    call = jax.jit(jax.shard_map(layer, mesh=mesh, **specs))
    assert "halfops" in str(jax.make_jaxpr(call)(x, w))
    assert_equal(call(x, w), expected(x, w))


def test_native_refuses_to_move_the_result():
    x = jax.device_put(integers((8, 8, 8), F32), NamedSharding(mesh_of(AxisType.Explicit), P()))
    with pytest.raises(ValueError, match="'native' lets Explicit axes shard only"):
        layer(x, x, out_sharding=x.sharding.update(spec=P("a")), implementation="native")
