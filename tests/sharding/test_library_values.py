"""The values of `test_libraries`' patterns, on CPU meshes. The host layer runs our kernels."""

import functools

import jax
import numpy as np
import pytest
from dot.oracle import F16, F32
from jax import P, lax
from moe import oracle as moe_oracle
from ragged import oracle

import jax_halfops as ho
from sharding import hlo

SIZES = np.int32([9, 0, 3, 1, 7, 0, 6, 2])
ON_HOST = [pytest.mark.host, pytest.mark.mma]
PRODUCTS = [
    pytest.param(functools.partial(ho.ragged_dot, implementation="xla"), id="xla"),
    pytest.param(
        functools.partial(ho.ragged_dot, implementation="native"), id="native", marks=ON_HOST
    ),
    pytest.param(lax.ragged_dot, id="switch", marks=ON_HOST),
]
MESHES = {"one device": (1, 1), "rows divide": (2, 4), "one axis divides": (3, 2)}


@pytest.fixture(autouse=True)
def _accelerated(monkeypatch):
    monkeypatch.setattr("jax_halfops._ragged.stock._is_faster", lambda *_: True)
    ho.accelerate()
    yield
    ho.accelerate(False)


def placed(shape, arrays, specs):
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    mesh = jax.sharding.Mesh(devices, ("a", "b"))
    return jax.device_put(list(arrays), [jax.NamedSharding(mesh, x) for x in specs])


@pytest.mark.parametrize("dot", PRODUCTS)
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("n", [16, 24], ids=["square", "oblong"])
def test_gemmas_weights_give_the_product_and_both_gradients(dot, mesh, n):
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 32, 16, n, 8)

    def store(w):
        return w.mT.reshape(8, 2, n // 2, 16)

    def both_passes(x, w, cotangent, sizes):
        def layer(x, w):
            return dot(x, w.transpose(0, 3, 1, 2).reshape(8, 16, n), sizes)

        y, pullback = jax.vjp(layer, x, w)
        return y, *pullback(cotangent)

    operands = placed(MESHES[mesh], [lhs, store(rhs), cotangent, SIZES], [P("b")] * 3 + [P()])
    program = jax.jit(both_passes).lower(*operands).compile()
    assert len(hlo.calls(program)) == (0 if dot is PRODUCTS[0].values[0] else 3)
    y, dx, dw = oracle.all_three(lhs, rhs, cotangent, SIZES)
    oracle.assert_exact(program(*operands), [y, dx, store(dw)])


@pytest.mark.parametrize("dot", PRODUCTS)
@pytest.mark.parametrize("groups", [6, 8], ids=["added whole", "scattered"])
@pytest.mark.parametrize("spec", [P(), P("a"), P(None, "b"), P("a", None, "b")], ids=str)
def test_the_devices_parts_of_a_weight_gradient_add_up_in_any_sharding(dot, groups, spec):
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 32, 16, 24, groups)
    sizes = SIZES[:groups]

    def gradient(x, w, cotangent):
        return jax.vjp(lambda w: dot(x, w, sizes), w)[1](cotangent)

    operands = placed((2, 4), [lhs, rhs, cotangent], [P("a"), spec, P("a")])
    result = jax.jit(gradient, out_shardings=operands[1].sharding)(*operands)
    oracle.assert_exact(result, oracle.all_three(lhs, rhs, cotangent, sizes)[2:])


@pytest.mark.parametrize("dot", PRODUCTS)
def test_a_weight_gradient_adds_up_in_a_shard_map_over_the_experts_alone(dot):
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 32, 16, 24, 8)
    specs = [P("b"), P("a", "b"), P("b", "a"), P()]
    operands = placed((2, 4), [lhs, rhs, np.tile(cotangent, 2), SIZES], specs)
    manual = {"in_specs": (P(), P("a"), P("a")), "out_specs": P(None, "a"), "axis_names": {"a"}}
    layer = jax.shard_map(dot, mesh=operands[0].sharding.mesh, **manual)

    def gradient(x, w, cotangent, sizes):
        return jax.vjp(lambda w: layer(x, w, sizes), w)[1](cotangent)

    halves = zip(np.split(rhs, 2), np.split(SIZES, 2), strict=True)
    expected = [oracle.all_three(lhs, w, cotangent, sizes)[2] for w, sizes in halves]
    oracle.assert_exact(jax.jit(gradient)(*operands), [np.concatenate(expected)])


@pytest.mark.parametrize("dot", PRODUCTS[:2])
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("transpose_rhs", [False, True])
def test_transposed_matrices_keep_their_bias_and_offset(dot, mesh, dtype, transpose_rhs):
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 32, 16, 32, 4, F16)
    bias, stored = cotangent[:4].astype(F32), (rhs if transpose_rhs else rhs.mT).astype(dtype)

    def both_passes(x, w, cotangent, bias):
        def layer(x, bias):
            return dot(x, w.mT, SIZES, group_offset=3, bias=bias, transpose_rhs=transpose_rhs)

        y, pullback = jax.vjp(layer, x, bias)
        return y, *pullback(cotangent)

    operands = placed(MESHES[mesh], [lhs, stored, cotangent, bias], [P("b"), P(), P("b"), P()])
    y, dx, _, d_bias = oracle.with_bias(lhs, rhs, cotangent, bias, SIZES, 3)
    oracle.assert_exact(jax.jit(both_passes)(*operands), [y, dx, d_bias])


@pytest.mark.parametrize("implementation", ["xla", pytest.param("native", marks=ON_HOST)])
@pytest.mark.parametrize("arrangement", ["halves", "pair"])
@pytest.mark.parametrize("transposed", [["w_in"], ["w_out"], ["w_in", "w_out"]], ids=str)
@pytest.mark.parametrize("mesh", ["one device", "rows divide"])
def test_moe_takes_any_of_its_matrices_transposed(implementation, arrangement, transposed, mesh):
    arrays, choices, cotangent = moe_oracle.draw_for_relu((8,), 8, 16, 4, 2)
    given = moe_oracle.arranged(moe_oracle.for_silu(arrays), arrangement)
    given = {name: x for name, x in given.items() if not isinstance(x, bool)}

    def swapped(given):
        return given | {name: jax.tree.map(lambda w: w.mT, given[name]) for name in transposed}

    def results(restore, given):
        def layer(given, choices):
            return ho.moe(experts=choices, **restore(given), implementation=implementation)

        trained = moe_oracle.both_passes(layer, given, choices, cotangent)
        return restore(trained) | {"inferred": layer(given, choices)}

    (stored,) = placed(MESHES[mesh], [swapped(given)], [P()])
    ours = jax.jit(functools.partial(results, swapped))(stored)
    moe_oracle.assert_equal({"y": ours["y"]}, {"y": expected_y(arrays, choices, cotangent)})
    as_given = jax.jit(functools.partial(results, lambda x: x))(given)
    jax.tree.map(np.testing.assert_array_equal, ours, as_given)


def expected_y(*drawn):
    return moe_oracle.expected(*drawn, activation=jax.nn.relu)["y"]


@pytest.mark.parametrize("sharded", [0, 1], ids=["experts", "hidden"])
def test_moe_on_explicit_axes_takes_one_transposed_matrix(sharded):
    arrays, choices, cotangent = moe_oracle.draw_for_relu((8,), 8, 16, 4, 2)
    given = moe_oracle.arranged(moe_oracle.for_silu(arrays), "halves")
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    spec = P(None, None, "a") if sharded else P("a")
    stored = jax.device_put(given.pop("w_out").mT, jax.NamedSharding(mesh, spec))
    y = jax.jit(lambda w: ho.moe(experts=choices, w_out=w.mT, **given))(stored)
    moe_oracle.assert_equal(y, expected_y(arrays, choices, cotangent))


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("spec", [P("a"), P("a", "b"), P(None, None, "b")], ids=str)
def test_an_approximate_router_on_auto_axes_is_exact(spec):
    logits = np.random.default_rng(0).permutation(4 * 8 * 128).reshape(4, 8, 128).astype(F32)
    (x,) = placed((2, 4), [logits], [spec])
    program = jax.jit(functools.partial(lax.approx_max_k, k=8)).lower(x).compile()
    assert [call.name for call in hlo.calls(program)] == ["top_k_v2"]
    values, indices = program(x)
    np.testing.assert_array_equal(indices, np.argsort(-logits)[..., :8])
    np.testing.assert_array_equal(values, -np.sort(-logits)[..., :8])
