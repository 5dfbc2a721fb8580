"""Layers of experts in the forms that model libraries use, compiled for one or four H100s."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jax_halfops as ho
from sharding import hlo
from sharding.cases import four_h100s, needs_cuda_compiler

pytestmark = needs_cuda_compiler

G, D, H, M = 128, 2048, 768, 65536  # Qwen3's, with 8,192 tokens.
MATRICES = G * D * H
SMALL_SCRATCH = MATRICES // 2  # Half of what a copy of one-byte matrices would take.
each_product = pytest.mark.parametrize("dot", [lax.ragged_dot, ho.ragged_dot], ids=["lax", "ours"])


@pytest.fixture(autouse=True)
def _accelerated():
    ho.accelerate()
    yield
    ho.accelerate(False)


def mesh_of(**sizes):
    devices = four_h100s()[: np.prod([*sizes.values()])]
    return jax.sharding.Mesh(np.reshape(devices, [*sizes.values()]), tuple(sizes))


def array(*shape, dtype="bfloat16", spec=(), mesh=None):
    sharding = jax.NamedSharding(mesh or mesh_of(data=1), P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def compiled(function, *operands, **options):
    return jax.jit(function, **options).lower(*operands).compile()


def stock(function, *operands):
    ho.accelerate(False)
    return compiled(function, *operands)


def assert_sharded_alike(program, other):
    assert hlo.result_shapes(program) == hlo.result_shapes(other)
    assert program.output_shardings == other.output_shardings


def names(program):
    return [call.name for call in hlo.calls(program)]


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def received(program):
    elements = collections.Counter()
    for each in hlo.collectives(program):
        elements[each.kind] += each.elements
    return elements


def trained(layer):
    """The result, and the gradients of the rows and the matrices."""

    def both_passes(x, w, *rest):
        y, pullback = jax.vjp(lambda x, w: layer(x, w, *rest), x, w)
        return y, *pullback(y)

    return both_passes


def scanned(layer):
    def stack(x, layers, *rest):
        step = jax.checkpoint(lambda x, w: (layer(x, w, *rest), None), prevent_cse=False)
        return lax.scan(step, x, layers)[0]

    return stack


def with_loop(loop, layer, shapes):
    if loop and jax.__version_info__ < (0, 11, 2):
        pytest.skip("this JAX copies the weights under any scan, as the manual says")
    return scanned(layer) if loop else layer, [array(*[2] * loop, *shape) for shape in shapes]


@each_product
@pytest.mark.parametrize("trains", [False, True])
def test_gemmas_transposed_and_reshaped_weights_are_not_copied(dot, trains):
    def layer(x, w, sizes):
        return dot(x, w.transpose(0, 3, 1, 2).reshape(128, 2816, 2 * 704), sizes)

    operands = array(1024 if trains else 8, 2816), array(128, 2, 704, 2816)
    program = compiled(trained(layer) if trains else layer, *operands, array(128, dtype="int32"))
    assert names(program) == ["ragged_dot_v2"] * (3 if trains else 1)
    assert scratch(program) < SMALL_SCRATCH


@each_product
@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("both", [False, True], ids=["first", "both"])
def test_transposed_weights_and_their_gradients_are_not_copied(dot, loop, both):
    def layer(x, w, sizes):
        return dot(dot(x, w[0].mT, sizes), w[1].mT if both else w[1], sizes)

    model, weights = with_loop(loop, layer, [(G, H, D), (G, D, H) if both else (G, H, D)])
    program = compiled(trained(model), array(1024, D), weights, array(G, dtype="int32"))
    assert set(names(program)) == {"ragged_dot_v2"}
    assert scratch(program) < SMALL_SCRATCH


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("tokens", [1, 256])
@pytest.mark.parametrize("both", [False, True], ids=["w_in", "both"])
def test_moe_copies_no_transposed_weights(both, tokens, loop):
    def layer(x, w, choices):
        return ho.moe(x, choices, None, w[0].mT, w[1].mT if both else w[1])

    model, weights = with_loop(loop, layer, [(G, 2 * H, D), (G, D, H) if both else (G, H, D)])
    operands = array(tokens, D), weights, array(tokens, 8, dtype="int32")
    program = compiled(model if tokens == 1 else trained(model), *operands)
    assert {"moe_activate_v1", "moe_few_tokens_v1"} & set(names(program))
    assert scratch(program) < SMALL_SCRATCH


@pytest.mark.parametrize("trains", [False, True])
def test_moe_with_any_activation_copies_no_transposed_weights(trains):
    def layer(x, w, choices):
        return ho.moe(x, choices, None, w[0].mT, w[1].mT, activation=jax.nn.relu)

    operands = array(256, D), [array(G, 2 * H, D), array(G, D, H)], array(256, 8, dtype="int32")
    program = compiled(trained(layer) if trains else layer, *operands)
    assert "ragged_dot_v2" in names(program)
    assert scratch(program) < SMALL_SCRATCH


def test_one_programs_transposes_do_not_change_the_next_program():
    def gradient(transposes):
        def layer(x, w, sizes):
            return lax.ragged_dot(x, w.mT if transposes else w, sizes)

        operands = array(1024, D), array(G, D, D), array(G, dtype="int32")
        return jax.jit(trained(layer)).lower(*operands).as_text()

    before = gradient(transposes=False)
    assert gradient(transposes=True) != before
    assert gradient(transposes=False) == before


@each_product
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("m", [8, 8192])
def test_one_byte_weights_are_not_copied(dot, dtype, transposes, m):
    weights = array(*((G, H, D) if transposes else (G, D, H)), dtype=dtype)
    program = compiled(
        lambda x, w, sizes: dot(x, w.mT if transposes else w, sizes),
        *(array(m, D), weights, array(G, dtype="int32")),
    )
    assert names(program) == ["quantized_product_v1"]
    assert scratch(program) < 2**20


@pytest.mark.parametrize("rows", ["bfloat16", "float32"])
@pytest.mark.parametrize("precision", [None, "highest"])
def test_float32_parameters_are_not_expanded(rows, precision):
    layer = functools.partial(lax.ragged_dot, precision=precision)
    operands = array(8192, D, dtype=rows), array(G, D, H, dtype="float32"), array(G, dtype="int32")
    program = compiled(trained(layer), *operands)
    assert names(program) == ["ragged_dot_v2"] * (0 if precision else 3)
    assert scratch(program) < 1.5e9 < G * 8192 * D * 2  # Which is JAX's least.


def test_a_vmap_is_not_expanded():
    operands = array(2, 8192, D), array(2, G, D, H), array(2, G, dtype="int32")
    program = compiled(trained(jax.vmap(lax.ragged_dot)), *operands)
    assert names(program).count("ragged_dot_v2") == 3
    assert scratch(program) < 0.3e9


@each_product
@pytest.mark.parametrize(
    ("weights", "resharding"),
    [
        pytest.param((), {"all-gather": MATRICES}, id="data"),
        pytest.param(("data",), {}, id="fsdp"),
        pytest.param((None, "data"), {"all-to-all": MATRICES // 4}, id="fsdp k"),
    ],
)
def test_on_auto_axes_each_device_multiplies_its_own_rows(dot, weights, resharding):
    on_mesh = functools.partial(array, mesh=mesh_of(data=4))
    operands = on_mesh(M, D, spec=["data"]), on_mesh(G, D, H, spec=weights)
    operands += (on_mesh(G, dtype="int32"),)
    forward = compiled(dot, *operands)
    assert received(forward) == ({"all-gather": MATRICES} if weights else {})
    assert hlo.result_shapes(forward) == [(M // 4, H)]
    like = tuple(x.sharding for x in (operands[0], *operands[:2]))
    program = compiled(trained(dot), *operands, out_shardings=like)
    assert [call.operands[0].shape[0] for call in hlo.calls(program)] == [M // 4] * 3
    assert received(program) == {**received(forward), "reduce-scatter": MATRICES // 4, **resharding}
    # The float32 gradient, a quarter of its sum, and the matrices if they must be gathered.
    assert scratch(program) < (4 + 1 + 2 * bool(weights)) * MATRICES + 2**20


@pytest.mark.parametrize("make", [lambda w: w.mT, lambda w: ho.quantize(w, "int4")])
def test_on_auto_axes_transposed_and_quantized_matrices_meet_each_devices_rows(make):
    on_mesh = functools.partial(array, mesh=mesh_of(data=4))
    stored = on_mesh(G, H, D)
    is_quantized = isinstance(types := jax.eval_shape(make, stored), ho.Quantized)
    if is_quantized:
        stored = jax.tree.map(lambda x: on_mesh(*x.shape, dtype=x.dtype), types)

    def layer(x, w, sizes):
        return ho.ragged_dot(x, w if is_quantized else make(w), sizes, transpose_rhs=is_quantized)

    program = compiled(layer, on_mesh(M, D, spec=["data"]), stored, on_mesh(G, dtype="int32"))
    (call,) = hlo.calls(program)
    assert (M // 4, H) in [x.shape for x in call.results]
    assert not received(program)
    assert scratch(program) < 2**20


@pytest.mark.parametrize("experts", [1, 2])
def test_skyrls_shard_map_over_the_experts_alone_still_divides_the_rows(experts):
    mesh = mesh_of(fsdp=4 // experts, ep=experts, tp=1)
    specs = {"in_specs": (P(), P("ep"), P("ep")), "out_specs": P(None, "ep")}
    layer = jax.shard_map(lax.ragged_dot, mesh=mesh, axis_names={"ep"}, **specs)
    operands = (
        array(M, D, spec=["fsdp"], mesh=mesh),
        array(G, D, H, spec=["ep", "fsdp", "tp"], mesh=mesh),
        array(G, dtype="int32", mesh=mesh),
    )

    def of_matrices(x, w, sizes):
        y, pullback = jax.vjp(lambda w: layer(x, w, sizes), w)
        return y, *pullback(y)

    program = compiled(of_matrices, *operands)
    assert [call.operands[0].shape[0] for call in hlo.calls(program)] == [M * experts // 4] * 2
    assert scratch(program) < 2e9


@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        (("a",), ()),
        (("b",), (None, "a")),
        ((), (None, None, "b")),
        (("a", "b"), (None, "b")),
        ((("b", "a"),), ("a",)),
    ],
    ids=str,
)
def test_on_auto_axes_results_are_sharded_as_without_the_switch(rows, weights):
    on_mesh = functools.partial(array, mesh=mesh_of(a=2, b=2))
    operands = on_mesh(M, 256, spec=rows), on_mesh(G, 256, 256, spec=weights)
    operands += (on_mesh(G, dtype="int32"),)
    program = compiled(trained(lax.ragged_dot), *operands)
    assert names(program) == ["ragged_dot_v2"] * 3
    assert_sharded_alike(program, stock(trained(lax.ragged_dot), *operands))


def test_on_auto_axes_decoding_stays_with_jax_since_the_matrices_may_be_sharded():
    on_mesh = functools.partial(array, mesh=mesh_of(model=4))
    operands = on_mesh(32, D), on_mesh(G, D, H, spec=[None, None, "model"])
    program = compiled(lax.ragged_dot, *operands, on_mesh(G, dtype="int32"))
    assert not names(program)
    assert not received(program)


def test_on_auto_axes_a_gradient_of_few_rows_gathers_them_in_place_of_adding_matrices():
    on_mesh = functools.partial(array, mesh=mesh_of(data=4))
    operands = on_mesh(8192, D, spec=["data"]), on_mesh(G, D, H), on_mesh(G, dtype="int32")
    program = compiled(trained(lax.ragged_dot), *operands)
    assert "ragged_dot_v2" in names(program)
    assert set(received(program)) == {"all-gather"}
    assert scratch(program) < 0.2e9


@pytest.mark.parametrize("spec", [("data",), (None, "data"), (None, None, "data")], ids=str)
def test_an_approximate_router_on_auto_axes_is_ours_and_sharded_as_jaxs(spec):
    logits = array(8, 1024, G, dtype="float32", spec=spec, mesh=mesh_of(data=4))
    router = functools.partial(lax.approx_max_k, k=8)
    program = compiled(router, logits)
    assert names(program) == ["top_k_v2"]
    if spec == ("data",):
        assert hlo.calls(program)[0].operands[0].shape == (2, 1024, G)
        # Left to itself, JAX 0.10 replicates the results, with the switch or without.
        assert not received(compiled(router, logits, out_shardings=logits.sharding))
    assert_sharded_alike(program, stock(router, logits))


def test_an_approximate_selection_from_long_rows_on_auto_axes_stays_with_jax():
    logits = array(64, 2**17, dtype="float32", spec=[None, "data"], mesh=mesh_of(data=4))
    assert not names(compiled(functools.partial(lax.approx_max_k, k=8), logits))


def test_a_program_on_auto_axes_survives_export():
    on_mesh = functools.partial(array, mesh=mesh_of(data=4))
    operands = on_mesh(M, D, spec=["data"]), on_mesh(G, H, D), on_mesh(G, dtype="int32")
    step = jax.jit(trained(lambda x, w, sizes: lax.ragged_dot(x, jnp.swapaxes(w, 1, 2), sizes)))
    export = jax.export.export(step, platforms=["cuda"], disabled_checks=ho.export_checks())
    program = compiled(export(*operands).call, *operands)
    assert names(program) == ["ragged_dot_v2"] * 3
    assert received(program) == {"reduce-scatter": MATRICES // 4, "all-gather": MATRICES}
    assert scratch(program) < 2e9


@pytest.mark.parametrize(("m", "is_ours"), [(128, False), (4096, True)])
def test_a_gradient_of_few_rows_stays_with_jax_since_it_can_fuse_a_cast(m, is_ours):
    def gradient(x, w, cotangent, sizes):
        return jax.vjp(lambda w: lax.ragged_dot(x, w.astype(x.dtype), sizes), w)[1](cotangent)

    operands = array(m, 256), array(64, 256, 1024, dtype="float32"), array(m, 1024)
    assert bool(names(compiled(gradient, *operands, array(64, dtype="int32")))) == is_ours
