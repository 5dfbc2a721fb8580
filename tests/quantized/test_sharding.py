"""Quantized matrices on a mesh of CPU devices."""

import functools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32, wide
from jax import P
from moe import whole_numbers as layers
from ragged import oracle as ragged
from sharding import hlo

import jax_halfops as ho
from quantized import oracle, whole_numbers
from quantized.oracle import AWQ, BY_ROWS, DEEPSEEK, GPT_OSS, KIMI, PLAIN, Storage
from quantized.whole_numbers import Layer, Product


def mesh_of(kind="Explicit"):
    kinds = (getattr(jax.sharding.AxisType, kind),) * 2
    return jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu")[:4])


def put(tree, mesh, *entries):
    """Each array along the axes that divide it."""

    def one(x):
        pairs = zip(entries, x.shape, strict=False)
        spec = P(*(axis if size % 2 == 0 else None for axis, size in pairs))
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    return jax.tree.map(one, tree)


def compiled(case, operands):
    return jax.jit(functools.partial(case.run, implementation=None)).lower(*operands).compile()


def collectives(program):
    return {each.kind for each in hlo.collectives(program)}


@pytest.mark.parametrize(
    ("storage", "inputs", "axes", "stays"),
    [
        (GPT_OSS, 128, ("a", None, None, "b"), True),
        (AWQ, 256, (None, None, "a", "b"), True),
        (KIMI, 64, ("a", "b", None, None), True),
        (DEEPSEEK, 256, (None, "a", "b", None), True),
        (BY_ROWS, 48, (None, "a", None, "b"), True),
        (PLAIN[0], 48, (None, None, "a", "b"), True),
        (DEEPSEEK, 704, (None, None, "a", "b"), False),
        (Storage("int4", (1, None)), 96, (None, None, None, "b"), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_any_sharding_gives_the_unsharded_product(kind, storage, inputs, axes, stays):
    """`stays` says that the shards are whole blocks, so only sums travel."""
    case, mesh, (m, g, n, k) = (
        Product(storage, 12, 256, inputs, 4, F16, False, True),
        mesh_of(kind),
        axes,
    )
    given = case.draw(np.random.default_rng(1))
    specs = (m, k), (g, n, k), (m, n), (g, n), (), ()
    operands = [put(x, mesh, *spec) for x, spec in zip(given, specs, strict=True)]
    program = compiled(case, operands)
    case.assert_exact(program(*operands), *given)
    if kind == "Explicit" and stays:
        assert collectives(program) <= {"all-reduce"}


@pytest.mark.parametrize("storage", [AWQ._replace(scales=F32), BY_ROWS], ids=str)
@pytest.mark.parametrize("axes", [("a", None, None, "b"), (None, "a", "b", None)], ids=str)
def test_sharded_scales_get_their_gradient(storage, axes):
    (m, g, n, k), mesh = axes, mesh_of()
    lhs, q, cotangent, _, sizes, _ = Product(storage, 12, 8, 256, 4).draw(np.random.default_rng(1))

    @jax.jit
    def gradient(lhs, q, cotangent):
        return jax.vjp(lambda q: ho.ragged_dot(lhs, q, sizes, transpose_rhs=True), q)[1](cotangent)[
            0
        ].scales

    sharded = put(q, mesh, g, n, k)
    result = gradient(put(lhs, mesh, m, k), sharded, put(cotangent, mesh, m, n))
    terms = ragged.outer(cotangent, lhs, sizes, 4) * oracle.unscaled(storage, q)
    np.testing.assert_array_equal(result, oracle.block_reduce(np.add, storage, terms))
    assert jax.typeof(result) == jax.typeof(sharded.scales)


@pytest.mark.parametrize(
    ("kind", "axes"),
    [("Explicit", ("a", None, "b")), ("Explicit", (None, "a", "b")), ("Auto", ("a", None, None))],
    ids=str,
)
def test_a_sharded_layers_scales_get_the_unsharded_gradient(kind, axes):
    (tokens, g, h), mesh = axes, mesh_of(kind)
    plain = layers.Layer(8, 32, 64, 4, 2, BF16, "halves", True, left_out=("biases",))
    case = Layer(plain, KIMI._replace(scales=F32), BY_ROWS)
    arrays, frozen, choices, dy = case.draw(np.random.default_rng(0))

    @jax.jit
    def gradients(x, choices, dy, *matrices):
        _, pullback = jax.vjp(lambda *w: ho.moe(x, choices, None, *w, transpose=True), *matrices)
        return [each.scales for each in pullback(dy)]

    given = [arrays["x"], choices, dy]
    sharded = put(frozen["w_in"], mesh, g, h), put(frozen["w_out"], mesh, g, None, h)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = gradients(*given, frozen["w_in"], frozen["w_out"])
    for x, y in zip(gradients(*put(given, mesh, tokens), *sharded), expected, strict=True):
        assert y.any()
        np.testing.assert_array_equal(x, y)


def test_vmap_along_an_explicit_axis_gives_each_members_product():
    rng, mesh, case = np.random.default_rng(0), mesh_of(), Product(KIMI, 6, 8, 64, 3)
    (lhs, q, cotangent, _, sizes, _), other = case.draw(rng), case.draw(rng)
    rows = [np.stack([x, other[i]]) for i, x in [(0, lhs), (2, cotangent), (4, sizes)]]
    call = jax.vmap(
        lambda q, a, b, sizes: case.run(a, q, b, None, sizes, None, None), (None, 0, 0, 0)
    )
    results = jax.device_get(jax.jit(call)(put(q, mesh), *put(rows, mesh, "a")))
    for i, (a, b, sizes) in enumerate(zip(*rows, strict=True)):
        case.assert_exact([x[i] for x in results], a, q, b, None, sizes, None)


@pytest.mark.parametrize(
    ("kind", "storage", "hidden", "arrangement", "axes", "travels"),
    [
        ("Explicit", GPT_OSS, 64, "interleaved", ("a", None, "b"), {"all-reduce"}),
        ("Explicit", AWQ, 256, "pair", (None, "a", "b"), {"all-reduce"}),
        ("Explicit", BY_ROWS, 24, "no gate", (None, "a", "b"), {"all-reduce"}),
        ("Explicit", KIMI, 32, "halves", ("a", None, None), set()),
        ("Explicit", DEEPSEEK, 256, "halves", ("a", None, "b"), None),
        ("Explicit", Storage("fp8", (None, None)), 16, "halves", ("a", None, "b"), None),
        ("Explicit", DEEPSEEK, 192, "pair", (None, "a", "b"), None),
        ("Auto", DEEPSEEK, 16, "pair", ("a", None, None), None),
        ("Auto", Storage("mxfp4", scales=oracle.E8M0), 64, "halves", ("a", "b", None), None),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "activation", ["silu", lambda x: jax.nn.silu(x)], ids=["named", "function"]
)
def test_any_sharding_gives_the_unsharded_layer(
    kind, storage, hidden, arrangement, axes, travels, activation
):
    (tokens, g, h), mesh = axes, mesh_of(kind)
    plain = layers.Layer(8, 32, hidden, 4, 2, BF16, arrangement, True, left_out=("biases",))
    arrays, frozen, choices, dy = Layer(plain, storage, storage).draw(np.random.default_rng(0))
    exact = layers.expected(plain, arrays, choices, dy)
    options = {"activation": activation, "interleaved": arrangement == "interleaved"}

    def call(x, choices, weights, w_in, w_out):
        return ho.moe(x, choices, weights, w_in, w_out, transpose=True, **options)

    operands = put([arrays["x"], choices, arrays["weights"]], mesh, tokens)
    operands += [put(frozen["w_in"], mesh, g, h), put(frozen["w_out"], mesh, g, None, h)]
    program = jax.jit(call).lower(*operands).compile()
    np.testing.assert_array_equal(wide(program(*operands)), exact["y"])
    assert travels is None or collectives(program) == travels
    gradient = jax.jit(lambda dy, x, *rest: jax.vjp(lambda x: call(x, *rest), x)[1](dy)[0])
    operands = [put(dy, mesh, tokens), *operands]
    program = gradient.lower(*operands).compile()
    np.testing.assert_array_equal(wide(program(*operands)), exact["x"])
    assert "quantized_ragged_dot" in program.as_text()
    assert "quantized_weight_gradient" not in program.as_text()


def split_inputs(q, x):
    specs = jax.tree.map(lambda x: P(None, None, "a" if x.shape[2] > 1 else None), q)

    @jax.shard_map(mesh=mesh_of("Auto"), in_specs=(P(None, "a"), specs), out_specs=P())
    def call(x, q):
        part = ho.ragged_dot(x, q, np.int32([3, 1]), None, F32, transpose_rhs=True)
        return jax.lax.psum(part, "a")

    return jax.jit(call)(x, q)


@pytest.mark.parametrize("storage", [GPT_OSS, AWQ, DEEPSEEK, BY_ROWS], ids=str)
def test_shard_map_divides_whole_blocks(storage):
    rng = np.random.default_rng(0)
    q, x = whole_numbers.matrices(rng, storage, (2, 8, 512)), ragged.whole(rng, (4, 512))
    exact = ragged.product(x, oracle.weights(storage, q).mT, [3, 1])
    np.testing.assert_array_equal(split_inputs(q, x), exact)


def test_shard_map_cannot_cut_a_block():
    q = ho.Quantized(np.ones((2, 8, 704), oracle.FP8), np.ones((2, 1, 6), F32), "fp8")
    with pytest.raises(ValueError, match="352 inputs and their 3 scales no longer match"):
        split_inputs(q, np.ones((4, 704), BF16))


def test_shard_map_divides_a_layers_experts():
    plain = layers.Layer(8, 32, 32, 4, 2, BF16, "halves", True, left_out=("biases",))
    arrays, frozen, choices, dy = Layer(plain, KIMI, GPT_OSS).draw(np.random.default_rng(0))

    @jax.shard_map(mesh=mesh_of("Auto"), in_specs=(P(), P("a")), out_specs=P())
    def call(x, frozen):
        own = choices - 2 * jax.lax.axis_index("a")
        part = ho.moe(x, own, arrays["weights"], **frozen, transpose=True)
        return jax.lax.psum(part.astype(F32), "a")

    exact = layers.expected(plain, arrays, choices, dy)["y"]
    np.testing.assert_array_equal(jax.jit(call)(arrays["x"], frozen), exact)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_quantize_and_dequantize_keep_a_sharding(format):
    w = np.random.default_rng(0).standard_normal((2, 8, 256), F32)
    sharded = put(w, mesh_of(), "a", None, "b")
    back = ho.quantize(sharded, format).dequantize()
    assert jax.typeof(back) == jax.typeof(sharded)
    whole = jax.device_put(w, jax.devices("cpu")[0])  # A GPU rounds its divisions otherwise.
    np.testing.assert_array_equal(back, ho.quantize(whole, format).dequantize())
