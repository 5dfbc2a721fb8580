"""moe on a mesh of CPU devices, and compiled for four H100s."""

import collections
import functools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32
from jax import P
from moe import oracle
from package import documents

import jax_halfops as ho
from sharding import hlo
from sharding.cases import four_h100s, needs_cuda_compiler


def cpu_mesh(*kinds):
    types = tuple(getattr(jax.sharding.AxisType, x) for x in kinds)
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu")[:4])


def shardings_of(given, mesh, tokens, experts=()):
    """For the arrays, the choices and the cotangent that `oracle.draw` gives."""
    own, shared = (jax.NamedSharding(mesh, P(*x)) for x in (tokens, experts))
    return {name: own if name in ("x", "weights") else shared for name in given[0]}, own, own


each_activation = pytest.mark.parametrize(
    "relu_layer",
    [oracle.with_named_relu, functools.partial(oracle.ours, activation=jax.nn.relu)],
    ids=["named", "function"],
)


def assert_like_the_loop(program, relu_layer, given, shardings):
    by_loop = functools.partial(oracle.by_loop, activation=jax.nn.relu)
    results = jax.jit(functools.partial(program, relu_layer))(*jax.device_put(given, shardings))
    oracle.assert_equal(results, oracle.in_float64(functools.partial(program, by_loop), *given))


def operands(kind, tokens, experts, hidden, arrangement):
    """Arranged before they are sharded, so the program under test is the layer alone."""
    mesh = cpu_mesh(kind, kind)
    arrays, choices, cotangent = oracle.draw_for_relu((8,), 8, 16, 4, 2)

    def arranged(arrays):
        return without_flags(oracle.arranged(oracle.for_silu(arrays, arrangement), arrangement))

    with jax.default_device(jax.devices("cpu")[0]):
        given, back = jax.vjp(arranged, arrays)
    specs = {"x": P(tokens), "weights": P(tokens), "w_in": P(experts, None, hidden)}
    specs |= {"w_out": P(experts, hidden), "b_in": P(experts, hidden), "b_out": P(experts)}
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, x), (specs, P(tokens), P(tokens)))
    exact = oracle.expected(arrays, choices, cotangent, arrangement, jax.nn.relu)
    return jax.device_put((given, choices, cotangent), shardings), back, exact


def without_flags(given):
    return {name: x for name, x in given.items() if not isinstance(x, bool)}


def layer(arrangement, given, choices, activation="silu"):
    flags = {"interleaved": arrangement == "interleaved", "activation": activation}
    return ho.moe(experts=choices, **given, **flags)


@pytest.mark.parametrize(
    ("kind", "tokens", "experts", "hidden", "arrangement", "collectives"),
    [
        ("Explicit", ("a", "b"), None, None, "halves", set()),
        ("Explicit", "a", "b", None, "halves", {"all-reduce"}),
        ("Explicit", "a", None, "b", "interleaved", {"all-reduce"}),
        ("Explicit", None, "a", "b", "pair", {"all-reduce"}),
        ("Explicit", "a", "a", "b", "halves", None),
        ("Auto", ("a", "b"), None, None, "pair", set()),
        ("Auto", "a", None, None, "halves", {"all-gather"}),  # Of the result, along "b".
        ("Auto", "b", None, None, "interleaved", None),
        ("Auto", "a", "b", None, "no gate", None),
    ],
)
@pytest.mark.parametrize("activation", ["silu", jax.nn.relu], ids=["named", "function"])
def test_any_sharding_gives_the_unsharded_layer(
    kind, tokens, experts, hidden, arrangement, collectives, activation
):
    placed, back, exact = operands(kind, tokens, experts, hidden, arrangement)
    forward = functools.partial(layer, arrangement, activation=activation)
    results = jax.jit(functools.partial(oracle.both_passes, forward))(*placed)
    y = results.pop("y")
    assert jax.typeof(y) == jax.typeof(placed[0]["x"])
    assert y.sharding.is_equivalent_to(placed[0]["x"].sharding, y.ndim)
    oracle.assert_equal({"y": y, **back(jax.device_get(results))[0]}, exact)
    if collectives is not None:
        compiled = jax.jit(forward).lower(*placed[:2]).compile()
        assert {x.kind for x in hlo.collectives(compiled)} == collectives


@pytest.mark.parametrize("kinds", [("Explicit", "Auto"), ("Auto", "Explicit"), ("Auto", "Auto")])
def test_vmap_over_a_sharded_batch_in_bfloat16(kinds):
    given = oracle.draw_for_relu((4, 2), 8, 8, 2, 1, dtype=BF16)
    axes = {name: 0 if name in ("x", "weights") else None for name in given[0]}
    placed = jax.device_put(given, shardings_of(given, cpu_mesh(*kinds), ["a"]))
    batch = jax.vmap(oracle.with_named_relu, (axes, 0))
    results = jax.jit(functools.partial(oracle.both_passes, batch))(*placed)
    oracle.assert_equal(results, oracle.expected(*given, activation=jax.nn.relu))


@each_activation
def test_reverse_mode_twice_on_a_mixed_mesh(relu_layer):
    def program(layer, arrays, choices, cotangent):
        def of_x(arrays, choices):
            return oracle.both_passes(layer, arrays, choices, cotangent)["x"]

        return oracle.both_passes(of_x, arrays, choices, cotangent)

    given = oracle.draw_for_relu((8,), 8, 8, 2, 2)
    shardings = shardings_of(given, cpu_mesh("Explicit", "Auto"), ["a"])
    assert_like_the_loop(program, relu_layer, given, shardings)


@each_activation
@pytest.mark.parametrize("is_outside", [True, False], ids=["vmap of vjp", "vjp of vmap"])
def test_vmap_along_an_explicit_axis_around_sharded_experts(relu_layer, is_outside):
    def program(layer, arrays, *rest):
        axes = {name: 0 if name in ("x", "weights") else None for name in arrays}
        if not is_outside:
            return oracle.both_passes(jax.vmap(layer, (axes, 0)), arrays, *rest)
        return jax.vmap(functools.partial(oracle.both_passes, layer), (axes, 0, 0))(arrays, *rest)

    given = oracle.draw_for_relu((2, 2), 8, 8, 2, 1, dtype=BF16)
    shardings = shardings_of(given, cpu_mesh("Explicit", "Explicit"), ["a"], ["b"])
    assert_like_the_loop(program, relu_layer, given, shardings)


@pytest.mark.parametrize("axes", [([], []), (["a"], ["b"])], ids=["replicated", "sharded"])
def test_no_tokens_have_a_gradient_without_set_mesh(axes):
    given = oracle.draw_for_relu((0,), 8, 8, 2, 2)
    shardings = shardings_of(given, cpu_mesh("Explicit", "Explicit"), *axes)
    assert_like_the_loop(oracle.both_passes, oracle.with_named_relu, given, shardings)


def test_passes_that_are_compiled_apart_may_have_different_devices():
    """With `in_shardings` alone, each pass learns of its devices only when it is lowered."""
    given = arrays, choices, cotangent = oracle.draw_for_relu((8,), 8, 8, 2, 2)
    exact = oracle.expected(*given, activation=jax.nn.relu)
    everywhere = {"in_shardings": jax.NamedSharding(cpu_mesh("Auto", "Auto"), P())}

    def forward(arrays):
        return jax.vjp(lambda arrays: oracle.with_named_relu(arrays, choices), arrays)

    with jax.default_device(jax.devices("cpu")[0]):
        for first, second in [(everywhere, {}), ({}, everywhere)]:
            y, pullback = jax.device_get(jax.jit(forward, **first)(arrays))
            (gradients,) = jax.jit(lambda f, dy: f(dy), **second)(pullback, cotangent)
            oracle.assert_equal({"y": y, **gradients}, exact)


@each_activation
def test_an_eager_call_on_auto_axes_is_sharded_like_its_tokens(relu_layer):
    given = oracle.draw_for_relu((8,), 8, 8, 2, 2)
    arrays, choices, _ = jax.device_put(given, shardings_of(given, cpu_mesh("Auto", "Auto"), ["b"]))
    assert relu_layer(arrays, choices).sharding.is_equivalent_to(choices.sharding, 2)


def test_an_export_on_auto_axes_has_its_gradient():
    placed, back, exact = operands("Auto", "a", None, None, "halves")
    forward = jax.jit(functools.partial(layer, "halves"))
    saved = jax.export.export(forward, platforms=["cpu"])(*placed[:2]).serialize(vjp_order=1)
    loaded = jax.export.deserialize(saved).call
    results = jax.jit(functools.partial(oracle.both_passes, loaded))(*placed)
    oracle.assert_equal({"y": results.pop("y"), **back(jax.device_get(results))[0]}, exact)


def test_shard_map_divides_the_experts():
    placed, back, exact = operands("Explicit", "a", "b", None, "halves")

    def on_shard(given, choices):
        first = jax.lax.axis_index("b") * len(given["w_out"])
        return jax.lax.psum(layer("halves", given, choices - first), "b")

    mesh = placed[1].sharding.mesh
    divided = jax.shard_map(on_shard, mesh=mesh, out_specs=P("a"))
    results = jax.jit(functools.partial(oracle.both_passes, divided))(*placed)
    oracle.assert_equal({"y": results.pop("y"), **back(jax.device_get(results))[0]}, exact)


def test_a_partly_manual_mesh_has_a_gradient():
    placed, back, exact = operands("Explicit", "a", None, "b", "pair")
    specs = {name: P("a") if name in ("x", "weights") else P() for name in placed[0]}, P("a")
    options = {"mesh": placed[1].sharding.mesh, "in_specs": specs, "out_specs": P("a")}
    divided = jax.shard_map(functools.partial(layer, "pair"), axis_names={"a"}, **options)
    results = jax.jit(functools.partial(oracle.both_passes, divided))(*placed)
    oracle.assert_equal({"y": results.pop("y"), **back(jax.device_get(results))[0]}, exact)


def test_vmap_of_a_gradient_may_name_an_auto_axis():
    placed, _, exact = operands("Auto", None, None, None, "halves")

    def of_x(given, choices, cotangent):
        return oracle.both_passes(functools.partial(layer, "halves"), given, choices, cotangent)[
            "x"
        ]

    def batch(*operands):
        stacked = jax.tree.map(lambda x: jax.lax.broadcast(x, [2]), operands)
        return jax.vmap(of_x, spmd_axis_name="a")(*stacked)

    oracle.assert_equal(jax.jit(batch)(*placed), np.stack([exact["x"]] * 2))


@pytest.mark.parametrize("is_on_mesh", [False, True])
def test_an_activation_may_close_over_a_parameter_on_a_mixed_mesh(is_on_mesh):
    mesh = cpu_mesh("Explicit", "Auto")
    given = oracle.draw(np.random.default_rng(0), (4,), 8, 8, 2, 1, F16, oracle.signs)
    placed = jax.device_put(given, shardings_of(given, mesh, ["a"]))

    def program(slope, *operands):
        layer = functools.partial(oracle.ours, activation=lambda z: slope * z)
        return oracle.both_passes(layer, *operands)

    slope = jax.device_put(F32.type(2), jax.NamedSharding(mesh, P())) if is_on_mesh else F32.type(2)
    exact = oracle.expected(*given, activation=lambda z: 2 * z)
    oracle.assert_equal(jax.jit(program)(slope, *placed), exact)


def test_an_export_takes_any_number_of_tokens_on_explicit_axes():
    (given, choices, _), _, exact = operands("Explicit", "a", "b", None, "halves")
    (half,) = jax.export.symbolic_shape("half")

    def symbolic(x):
        return jax.ShapeDtypeStruct((2 * half, x.shape[1]), x.dtype, sharding=x.sharding)

    types = given | {name: symbolic(given[name]) for name in ("x", "weights")}, symbolic(choices)
    forward = jax.jit(functools.partial(layer, "halves"))
    exported = jax.export.export(forward, platforms=["cpu"])(*types)
    oracle.assert_equal(exported.call(given, choices), exact["y"])


def test_vmap_over_a_sharded_stack_of_sharded_layers():
    (given, choices, _), _, exact = operands("Explicit", None, "b", None, "halves")

    def stacked(x):
        wanted = x.sharding.update(spec=P("a", *x.sharding.spec))
        return jax.device_put(np.stack([np.asarray(x)] * 2), wanted)

    batch = jax.jit(jax.vmap(functools.partial(layer, "halves")))
    y = batch(*jax.tree.map(stacked, (given, choices)))
    assert jax.typeof(y).sharding.spec == P("a", None, None)
    oracle.assert_equal(y, np.stack([exact["y"]] * 2))


TOKENS, D, H, G, K = 1024, 256, 512, 8, 2
MATRICES = 3 * G * D * H


@needs_cuda_compiler
@pytest.mark.parametrize(
    ("kind", "tokens", "experts", "hidden", "rows", "forward", "both"),
    [
        ("Explicit", "x", None, None, TOKENS * K // 4, {}, {"all-reduce": MATRICES}),
        ("Auto", "x", None, None, TOKENS * K // 4, {}, {"all-reduce": MATRICES}),
        (
            "Explicit",
            None,
            "x",
            None,
            TOKENS * K,
            {"all-reduce": TOKENS * D},
            {"all-reduce": TOKENS * (2 * D + K)},
        ),
        (
            "Explicit",
            None,
            None,
            "x",
            TOKENS * K,
            {"all-reduce": TOKENS * D},
            {"all-reduce": TOKENS * (2 * D + K)},
        ),
        (
            *("Explicit", "x", "x", None, TOKENS * K),
            {"all-gather": TOKENS * (D + 2 * K), "reduce-scatter": TOKENS * D // 4},
            {"all-gather": TOKENS * (2 * D + 2 * K), "reduce-scatter": TOKENS * (2 * D + K) // 4},
        ),
    ],
)
def test_what_four_h100s_send_each_other(kind, tokens, experts, hidden, rows, forward, both):
    mesh = jax.sharding.Mesh(four_h100s(), ("x",), (getattr(jax.sharding.AxisType, kind),))

    def struct(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    x, choices = struct((TOKENS, D), BF16, tokens), struct((TOKENS, K), np.int32, tokens)
    given = {"x": x, "weights": struct((TOKENS, K), F32, tokens)}
    given["w_in"] = struct((G, D, 2 * H), BF16, experts, None, hidden)
    given["w_out"] = struct((G, H, D), BF16, experts, hidden)

    def interleaved(given, choices):
        return ho.moe(experts=choices, **given, interleaved=True)

    programs = [
        (interleaved, (given, choices), forward),
        (functools.partial(oracle.both_passes, interleaved), (given, choices, x), both),
    ]
    for function, types, wanted in programs:
        compiled, received = jax.jit(function).lower(*types).compile(), collections.Counter()
        for each in hlo.collectives(compiled):
            received[each.kind] += each.elements
        assert received == wanted
        (fused,) = (call for call in hlo.calls(compiled) if call.name == "moe_activate_v1")
        assert fused.results[-1].shape == (rows, H // 4 if hidden else H)


@needs_cuda_compiler
@pytest.mark.parametrize(
    ("tokens", "has_mesh", "shares"),
    [
        (P(("a", "b")), True, {}),
        (P(("a", "b")), False, {}),
        (P("a"), True, {"all-gather": 2}),
        (P("a"), False, {"all-gather": 2}),
        (P("b"), True, {"collective-permute": 2, "all-gather": 2}),
        (P("a", "b"), True, {"all-to-all": 2}),
    ],
    ids=str,
)
def test_four_h100s_on_auto_axes_each_take_a_quarter_of_the_tokens(tokens, has_mesh, shares):
    """`shares` is what a device receives in the forward pass, in quarters of `x`."""
    mesh = jax.sharding.Mesh(np.reshape(four_h100s(), (2, 2)), ("a", "b"))
    x, choices = (8, TOKENS // 8, D), (8, TOKENS // 8, K)
    given = {"x": x, "w_in": (G, D, 2 * H), "w_out": (G, H, D)}
    types = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in given.items()}
    types = types, jax.ShapeDtypeStruct(choices, np.int32), types["x"]
    shardings = shardings_of(types, mesh, tokens)
    if has_mesh:
        types = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), types, shardings)

    def unweighted(given, choices):
        return ho.moe(experts=choices, weights=None, **given)

    for passes, function in enumerate(
        [lambda *x: {"y": unweighted(*x[:2])}, functools.partial(oracle.both_passes, unweighted)], 1
    ):
        compiled = jax.jit(function, in_shardings=shardings).lower(*types).compile()
        received = collections.Counter()
        for each in hlo.collectives(compiled):
            received[each.kind] += each.elements // (TOKENS * D // 4)
        assert received.pop("all-reduce", 0) == (passes - 1) * MATRICES // (TOKENS * D // 4)
        assert received == {kind: passes * share for kind, share in shares.items()}
        fused = (call for call in hlo.calls(compiled) if call.name == "moe_activate_v1")
        assert {call.results[-1].shape for call in fused} == {(TOKENS * K // 4, H)}
        like_x = hlo.result_shapes(compiled)[-passes:]  # "x" and "y" sort last.
        assert like_x == [shardings[1].shard_shape(x)] * passes


@needs_cuda_compiler
def test_the_manuals_shard_map_keeps_a_sharded_sequence_in_place_on_auto_axes():
    grid = jax.sharding.Mesh(np.reshape(four_h100s(), (2, 2)), ("data", "sequence"))
    own = P("data", "sequence")

    def struct(spec, dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(grid, spec))

    tokens = (struct(own, *x) for x in [(BF16, 8, 16, D), (np.int32, 8, 16, K), (F32, 8, 16, K)])
    matrices = struct(P(), BF16, G, D, 2 * H), struct(P(), BF16, G, H, D)
    recipe = documents.function("sharding.md", "local_moe", grid=grid, own=own)
    compiled = recipe.lower(*tokens, *matrices).compile()
    assert "moe_few_tokens_v1" in {call.name for call in hlo.calls(compiled)}
    assert not hlo.collectives(compiled)
