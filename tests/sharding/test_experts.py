"""ragged_dot, dispatch and combine on eight devices. The host layer runs them with our kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import F16, F32, assert_equal
from experts import oracle as experts_oracle
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from ragged import oracle

import jax_halfops as ho
from sharding import hlo

KINDS = {"explicit": AxisType.Explicit, "auto": AxisType.Auto}
SIZES = np.int32([9, 0, 3, 1, 7, 0, 6, 2])


@pytest.fixture(params=["xla", pytest.param("native", marks=[pytest.mark.host, pytest.mark.mma])])
def implementation(request):
    return request.param


def mesh_of(kind, shape=(2, 4), names=("a", "b")):
    return jax.make_mesh(shape, names, (KINDS[kind],) * len(shape), devices=jax.devices("cpu"))


def placed(mesh, arrays, specs):
    return jax.device_put(list(arrays), [NamedSharding(mesh, x) for x in specs])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "result"),
    [
        (P(), P(None, None, "b"), P(), P(None, "b")),
        (P(None, "b"), P(None, "b"), P(), P(None, None)),
        (P(None, "a"), P(None, "a", "b"), P(), P(None, "b")),
        (P(("a", "b")), P(), P(), P(("a", "b"), None)),
        (P(), P("b"), P("b"), P(None, None)),
        (P("a"), P("b"), P(), P("a", None)),
        (P("b"), P("b", "a"), P("a"), P("b", None)),
    ],
)
@pytest.mark.parametrize("offset", [None, 3])
def test_any_sharding_of_a_ragged_product(kind, lhs, rhs, sizes, result, offset, implementation):
    arrays = oracle.operands(np.random.default_rng(0), 32, 16, 24, 4 if offset else 8)
    arrays += [arrays[2][: len(arrays[1])].astype(F32)] * bool(offset)  # A bias.
    specs = [lhs, rhs, result, P(*sizes[:1])][: len(arrays)]
    operands = placed(mesh_of(kind), [*arrays, SIZES], [*specs, sizes])
    call = oracle.both_passes_with_bias if offset else oracle.both_passes
    results = call(*operands, offset, implementation=implementation)
    expected = oracle.with_bias if offset else oracle.all_three
    oracle.assert_exact(results, expected(*arrays, SIZES, offset or 0))
    if kind == "explicit":
        wanted = [
            jax.typeof(x).sharding.spec for x in (operands[2], *operands[:2], *operands[3:-1])
        ]
        assert [jax.typeof(x).sharding.spec for x in results] == wanted


@pytest.mark.parametrize(
    ("lhs", "rhs", "collectives"),
    [
        (P(), P(None, None, "b"), set()),
        (P("b"), P(), set()),
        (P(None, "b"), P(None, "b"), {"all-reduce"}),
        (P(), P("b"), {"all-reduce"}),
    ],
)
def test_explicit_axes_gather_no_operand(lhs, rhs, collectives, implementation):
    arrays = oracle.operands(np.random.default_rng(0), 32, 16, 24, 8, F16)
    operands = placed(mesh_of("explicit"), [*arrays[:2], SIZES], [lhs, rhs, P()])
    call = jax.jit(functools.partial(ho.ragged_dot, implementation=implementation))
    assert {x.kind for x in hlo.collectives(call.lower(*operands).compile())} == collectives


def test_a_bias_gets_its_gradient_without_gathering_the_rows(implementation):
    arrays = oracle.operands(np.random.default_rng(0), 32, 16, 24, 8, F16)
    specs = [P("b"), P(), P("b"), P(), P()]
    operands = placed(mesh_of("explicit"), [*arrays, arrays[2][:8], SIZES], specs)
    lowered = oracle.both_passes_with_bias.lower(*operands, implementation=implementation)
    assert {x.kind for x in hlo.collectives(lowered.compile())} == {"all-reduce"}


def test_the_gradient_of_sharded_experts_is_made_on_their_devices(implementation):
    arrays = oracle.operands(np.random.default_rng(0), 32, 16, 24, 8, F16)
    operands = placed(mesh_of("explicit"), [*arrays, SIZES], [P(), P("b"), P(), P()])
    text = oracle.both_passes.lower(*operands, implementation=implementation).compile().as_text()
    assert "[2,16,24]" in text
    assert "[8,16,24]" not in text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shares_weights", [True, False])
def test_vmap_over_a_sharded_batch(kind, shares_weights, implementation):
    rng = np.random.default_rng(0)
    members = [[*oracle.operands(rng, 32, 8, 16, 8), rng.permutation(SIZES)] for _ in range(4)]
    arrays = [np.stack(x) for x in zip(*members, strict=True)]
    specs, axes = [P("a", None, "b"), P("a"), P("a"), P("a")], [0] * 4
    if shares_weights:
        members = [[x[0], members[0][1], *x[2:]] for x in members]
        arrays[1], specs[1], axes[1] = arrays[1][0], P(), None
    call = jax.vmap(functools.partial(oracle.both_passes, implementation=implementation), axes)
    expected = zip(*(oracle.all_three(*x) for x in members), strict=True)
    oracle.assert_exact(call(*placed(mesh_of(kind), arrays, specs)), map(np.stack, expected))


def test_shared_weights_get_their_gradient_beside_an_auto_axis(implementation):
    mesh = jax.make_mesh((2, 4), ("a", "b"), tuple(KINDS.values()), devices=jax.devices("cpu"))
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 32, 8, 8, 8)
    operands = placed(
        mesh, [np.stack([lhs, lhs]), rhs, np.stack([cotangent] * 2)], [P("a"), P(), P("a")]
    )
    dot = functools.partial(ho.ragged_dot, group_sizes=SIZES, implementation=implementation)
    gradient = jax.jit(lambda x, w, ct: jax.vjp(jax.vmap(dot, (0, None)), x, w)[1](ct)[1])(
        *operands
    )
    oracle.assert_exact([gradient], [2 * oracle.outer(lhs, cotangent, SIZES, 8)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [(), ("a",)])
@pytest.mark.parametrize(("tokens", "width"), [("b", None), (None, "b")])
def test_any_sharding_of_dispatch_and_combine(kind, batch, tokens, width, implementation):
    rng = np.random.default_rng(0)
    members = [experts_oracle.operands(rng, (2, 4), 2, 16, 5, F16) for _ in range(2)]
    expected = [experts_oracle.expected(*x, count=5) for x in members]
    arrays, expected = (
        [np.stack(x) if batch else x[0] for x in zip(*each, strict=True)]
        for each in (members, expected)
    )
    specs = [(None, tokens, width), (None, width), (None, tokens), (None, tokens)]
    x, rows, *rest = placed(mesh_of(kind), arrays, [P(*batch, *spec) for spec in specs])

    def both_passes(x, rows, weights, experts):
        options = {"implementation": implementation}

        def score(x, rows, weights):
            sent, routing = ho.dispatch(x, experts, 5, **options)
            y = ho.combine(rows, routing, weights, **options)
            total = (sent * lax.stop_gradient(rows)).sum() + (y * lax.stop_gradient(x)).sum()
            return total, (routing.group_sizes, routing.experts, sent, y)

        (dx, *gradients), (*forward, y) = jax.grad(score, (0, 1, 2), has_aux=True)(x, rows, weights)
        return *forward, dx, y, *gradients

    call = jax.jit(jax.vmap(both_passes) if batch else both_passes)
    oracle.assert_exact(call(x, rows, *rest), expected)


def experts_of(x, weights, experts, w_in, w_out, **options):
    """Whole numbers stay whole, so any order of the sums gives the same bits."""
    rows, routing = ho.dispatch(x, experts, len(w_in), **options)
    hidden = jax.nn.relu(ho.ragged_dot(rows, w_in, routing.group_sizes, **options))
    rows = ho.ragged_dot(hidden, w_out, routing.group_sizes, **options)
    return ho.combine(rows, routing, weights, **options)


def by_dropping(x, weights, experts, w_in, w_out, **options):
    x, weights, experts = (lax.all_gather(each, "e", tiled=True) for each in (x, weights, experts))
    first = lax.axis_index("e") * len(w_in)
    y = experts_of(x, weights, experts - first, w_in, w_out, **options)
    return lax.psum_scatter(y, "e", tiled=True)


def by_offset(x, weights, experts, w_in, w_out, **options):
    x, weights, experts = (lax.all_gather(each, "e", tiled=True) for each in (x, weights, experts))
    rows, routing = ho.dispatch(x, experts, 16, **options)
    first = lax.axis_index("e") * len(w_in)
    dot = functools.partial(ho.ragged_dot, group_offset=first, **options)
    rows = dot(jax.nn.relu(dot(rows, w_in, routing.group_sizes)), w_out, routing.group_sizes)
    return lax.psum_scatter(ho.combine(rows, routing, weights, **options), "e", tiled=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("on_shard", [by_dropping, by_offset])
def test_experts_split_over_eight_devices_give_the_unsharded_layer(kind, on_shard, implementation):
    rng, mesh = np.random.default_rng(0), mesh_of(kind, (8,), ("e",))
    shapes = [(24, 8), (24, 2), (16, 8, 16), (16, 16, 8)]
    arrays = [oracle.whole(rng, shape, F16, 1) for shape in shapes]
    experts = rng.integers(16, size=(24, 2), dtype=np.int32)

    def both_passes(layer, experts, *arrays):
        y, pullback = jax.vjp(lambda x, w, *rest: layer(x, w, experts, *rest), *arrays)
        return y, *pullback(arrays[0])

    def dense(x, weights, experts, w_in, w_out):
        hidden = jax.nn.relu(jnp.einsum("td,tjdh->tjh", x, w_in[experts]))
        return jnp.einsum("tj,tjh,tjhd->td", weights, hidden, w_out[experts])

    layer = functools.partial(on_shard, implementation=implementation)
    layer = jax.shard_map(layer, mesh=mesh, in_specs=P("e"), out_specs=P("e"))
    operands = placed(mesh, [experts, *arrays], [P("e")] * 5)
    ours = jax.jit(functools.partial(both_passes, layer))(*operands)
    jax.tree.map(assert_equal, ours, both_passes(dense, experts, *(x.astype(F32) for x in arrays)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda x, w: ho.ragged_dot(x, w, SIZES), (8, 64, 64)), (ho.dense, (64, 64))],
    ids=["ragged_dot", "dense"],
)
def test_a_scan_over_sharded_rows_keeps_no_copy_of_the_matrices(layer, shape):
    def scanned(x, stack):
        return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]

    types = [
        jax.ShapeDtypeStruct(size, F16, sharding=NamedSharding(mesh_of("explicit"), spec))
        for size, spec in [((32, 64), P("a")), ((3, *shape), P())]
    ]
    traced = jax.make_jaxpr(lambda *x: jax.vjp(scanned, *x)[1])(*types).jaxpr
    made = {x.aval.shape for x in traced.outvars if x not in traced.invars}
    assert (3, 32, 64) in made
    assert (3, *shape) not in made
