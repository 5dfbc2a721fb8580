"""The scratch that XLA plans for the CPU, and for an H100, which needs no device."""

import functools

import jax
import jax.numpy as jnp
import pytest
from lowering import needs_cuda_build
from package import documents
from sharding.cases import four_h100s, needs_cuda_compiler

import jax_halfops as ho
from quantized.oracle import FORMATS

on_each = pytest.mark.parametrize("implementation", ["xla", None])

# The experts, the choices, d and h.
QWEN, GPT_OSS, MIXTRAL = (128, 8, 2048, 768), (32, 4, 2880, 2880), (8, 2, 4096, 14336)


def quantized(format, *shape):
    w = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return jax.eval_shape(functools.partial(ho.quantize, format=format), w)


def scratch_mib(function, *types):
    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], ("x",)), jax.P())
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=one), types)
    return jax.jit(function).lower(*placed).compile().memory_analysis().temp_size_in_bytes / 2**20


@needs_cuda_compiler
@on_each
@pytest.mark.parametrize(
    ("format", "model", "tokens"),
    [("int4", QWEN, 1), ("fp8", QWEN, 128), ("mxfp4", GPT_OSS, 128), ("int8", MIXTRAL, 16)],
    ids=str,
)
def test_decoding_takes_under_32_mib(format, model, tokens, implementation):
    count, k, d, h = model
    routing = (jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.int32, jnp.float32))
    call = functools.partial(ho.moe, transpose=True, implementation=implementation)
    matrices = quantized(format, count, 2 * h, d), quantized(format, count, d, h)
    assert (
        scratch_mib(call, jax.ShapeDtypeStruct((tokens, d), jnp.bfloat16), *routing, *matrices) < 32
    )


@needs_cuda_compiler
@on_each
@pytest.mark.parametrize("format", ["mxfp4", "fp8", "plain"])
def test_many_rows_and_their_gradient_unpack_under_256_mib(format, implementation):
    """Unpacked, the matrices would take 768 MiB."""
    count, _, d, h = QWEN
    rhs = quantized(format.replace("plain", "int8"), count, 2 * h, d)

    def both_passes(lhs, rhs, sizes):
        options = {"transpose_rhs": True, "implementation": implementation}
        y, pullback = jax.vjp(lambda x: ho.ragged_dot(x, rhs, sizes, **options), lhs)
        return y, pullback(y)

    lhs, sizes = (
        jax.ShapeDtypeStruct((16384, d), jnp.bfloat16),
        jax.ShapeDtypeStruct((count,), jnp.int32),
    )
    assert scratch_mib(both_passes, lhs, rhs.values if format == "plain" else rhs, sizes) < 256


@pytest.mark.parametrize("format", FORMATS)
def test_the_cpu_copies_neither_values_nor_narrow_scales(format):
    count, _, d, h = QWEN
    one = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], ("x",)), jax.P())

    def placed(x):
        dtype = jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=one)

    lhs, sizes = jax.ShapeDtypeStruct((128, d), "float32"), jax.ShapeDtypeStruct((8 * count,), "i4")
    types = jax.tree.map(placed, (lhs, quantized(format, 8 * count, 2 * h, d), sizes))
    compiled = jax.jit(functools.partial(ho.ragged_dot, transpose_rhs=True)).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 << 20


@needs_cuda_compiler
def test_the_manuals_stack_of_layers_copies_none():
    count, k, d, h = QWEN
    types = [((16, d), jnp.bfloat16), ((16, k), jnp.int32), ((16, k), jnp.float32)]
    tokens = (jax.ShapeDtypeStruct(*each) for each in types)
    matrices = quantized("int4", 3, count, 2 * h, d), quantized("int4", 3, count, d, h)
    assert scratch_mib(documents.function("recipes.md", "all_layers"), *tokens, *matrices) < 32


@needs_cuda_compiler
@needs_cuda_build
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="XLA copies each layer's weights")
@pytest.mark.parametrize(("format", "tokens"), [("int4", 1), ("fp8", 128), ("mxfp4", 128)])
def test_the_kernels_read_a_scanned_layer_where_it_lies(format, tokens):
    def scanned(x, experts, weights, *stack):
        def step(x, matrices):
            return x + ho.moe(x, experts, weights, *matrices, transpose=True), None

        return jax.lax.scan(step, x, stack)[0]

    count, k, d, h = QWEN
    types = [((tokens, d), jnp.bfloat16), ((tokens, k), jnp.int32), ((tokens, k), jnp.float32)]
    matrices = quantized(format, 3, count, 2 * h, d), quantized(format, 3, count, d, h)
    assert scratch_mib(scanned, *(jax.ShapeDtypeStruct(*x) for x in types), *matrices) < 32
