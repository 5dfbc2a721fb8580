"""XLA's real GPU compile for four H100s, which needs no device, and its calls on one GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from package import documents

import jax_halfops as ho
from sharding import call_oracle, hlo
from sharding.cases import (
    CASES,
    ON_SHARDS,
    four_h100s,
    make_mesh,
    needs_cuda_compiler,
    program,
    with_gradients,
)

pytestmark = needs_cuda_compiler

# On two by two devices: the largest operand of each call, forward and backward, in any order.
# Then the elements that each device receives in all-reduces, for each result or gradient in turn.
ON_EACH_DEVICE = {
    "top_k, batch": ([(2, 4, 5000)], []),
    "top_k, vmapped": ([(2, 4, 64)], []),
    "top_k, long rows": ([(2, 65536)], []),
    "gelu, batch": ([(1, 16, 64)] * 2, [64]),
    "gelu, features": ([(1, 32, 32)] * 2, [32]),
    "gelu, vmapped": ([(1, 32, 32)] * 2, [32]),
    "dot, batch": ([(8, 30, 20), (8, 30, 20), (8, 10, 30)], []),
    "dot, m and n": ([(1, 96, 80), (1, 96, 80), (1, 32, 96)], [32 * 96, 96 * 80]),
    "dot, k": ([(1, 96, 160), (1, 96, 160), (1, 32, 160)], [32 * 160, 96 * 160]),
    "dense, batch and sequence": ([(1, 96, 160), (1, 96, 160), (1, 16, 160)], [96 * 160, 160]),
    "dense, k": ([(1, 48, 160), (1, 48, 160), (1, 32, 160)], [32 * 160, 48 * 160, 160]),
    "dense and gelu, n": (
        [(1, 96, 80), (1, 96, 80), (1, 32, 96), (1, 1, 32 * 80), (1, 1, 32 * 80)],
        [32 * 96, 96 * 80, 80],
    ),
    "dense and gelu, k": (
        [(1, 48, 160), (1, 48, 160), (1, 32, 160), (1, 1, 32 * 160), (1, 1, 32 * 160)],
        [32 * 160, 48 * 160, 160],
    ),
}
ON_EACH_DEVICE["dense and gelu, vmapped"] = ON_EACH_DEVICE["dense and gelu, n"]


@functools.cache
def compiled(name, mode, stock=False):
    mesh = make_mesh(four_h100s(), mode)
    operands = [
        jax.ShapeDtypeStruct(shape, np.float16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in CASES[name].operands
    ]
    # By default, a small shard may go to XLA because that is faster.
    ours = program(name, mode, mesh, None if mode == "auto" else "native")
    return jax.jit(with_gradients(CASES[name].stock if stock else ours)).lower(*operands).compile()


def largest_operands(program):
    calls = hlo.calls(program)
    return sorted(max(call.operands, key=lambda x: x.size).shape for call in calls)


@pytest.mark.parametrize(("name", "mode"), [x for x in ON_SHARDS if x[0] != "top_k, vocabulary"])
def test_our_calls_run_on_shards_and_nothing_is_gathered(name, mode):
    shapes, sums = ON_EACH_DEVICE[name]
    if (name, mode) == ("top_k, long rows", "auto"):  # In parts, in case the rows are sharded.
        shapes = [(2, 4, 16384), (2, 4 * 8)]
    assert largest_operands(compiled(name, mode)) == sorted(shapes)
    collectives = hlo.collectives(compiled(name, mode))
    assert {x.kind for x in collectives} <= {"all-reduce"}
    # XLA may merge several into one.
    assert len(collectives) <= len(sums)
    assert sum(x.elements for x in collectives) == sum(sums)


@pytest.mark.parametrize(
    ("mode", "shard", "parts"), [("explicit", (1, 1, 32768), 2), ("auto", (1, 2, 16384), 4)]
)
def test_a_sharded_vocabulary_exchanges_only_candidates(mode, shard, parts):
    program, k = compiled("top_k, vocabulary", mode), 8
    assert largest_operands(program) == sorted([shard, (1, parts * k)])
    collectives = hlo.collectives(program)
    assert len(collectives) == 2  # Values and indices.
    assert max(x.elements for x in collectives) == parts * k


@pytest.mark.parametrize("name", [x for x in CASES if "top_k" not in x and "vmapped" not in x])
def test_with_auto_axes_we_send_no_more_than_stock_jax(name):
    ours, stock = (hlo.collectives(compiled(name, "auto", stock)) for stock in (False, True))
    assert {x.kind for x in ours} <= {x.kind for x in stock}
    assert len(ours) <= len(stock)
    assert sum(x.bytes for x in ours) <= sum(x.bytes for x in stock)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_xla_adds_no_kernel_to_our_calls(dtype):
    def gradients(*operands):
        def layer(x, w, bias, gate):
            y = ho.batched_dot(x, w, implementation="native")
            return ho.fast_gelu(y, bias, gate=gate, implementation="native")

        y, pull_back = jax.vjp(layer, *operands)
        return pull_back(y)

    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], "only"), jax.P())
    shapes = [(256, 512), (512, 384), (384,), (256, 384)]
    operands = (jax.ShapeDtypeStruct(shape, dtype, sharding=one) for shape in shapes)
    program = jax.jit(gradients).lower(*operands).compile()
    assert len(hlo.calls(program)) == 5
    assert not re.search(r" (fusion|multiply|copy)\(", program.as_text())


@pytest.mark.parametrize("loop", ["scan", "python"])
def test_the_manuals_loops_over_layers_copy_no_weights(loop):
    if loop == "scan" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("this JAX copies them under any scan, as the manual says")
    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], "only"), jax.P())
    array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16, sharding=one)
    shapes = (512, 64), (64, 512, 1024), (64, 512, 512)
    layer = documents.function(
        "experts.md", "layer", route=documents.function("experts.md", "route")
    )
    if loop == "scan":
        stack = documents.function("recipes.md", "stack")
        model = functools.partial(stack, lambda x, params: layer(x, *params))
        params = [array((4, *shape)) for shape in shapes]
    else:

        def model(x, layers):
            return functools.reduce(lambda x, params: layer(x, *params), layers, x)

        params = [list(map(array, shapes))] * 2
    gradients = jax.grad(lambda *operands: model(*operands).sum(), (0, 1))
    program = jax.jit(gradients).lower(array((16, 512)), params).compile()
    smaller_weights = 2 * np.prod(shapes[-1])
    assert program.memory_analysis().temp_size_in_bytes < smaller_weights / 2


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "mode"), [x for x in ON_SHARDS if x[1] != "manual"])
def test_each_devices_calls_are_right_on_this_gpu(name, mode):
    calls = hlo.calls(compiled(name, mode))
    assert calls
    call_oracle.check(calls)


@pytest.mark.parametrize(
    "call",
    [jnp.argsort, jax.vmap(jnp.argsort), functools.partial(jnp.argsort, axis=0)],
    ids=["plain", "vmap", "first axis"],
)
def test_an_accelerated_argsort_gathers_nothing(call):
    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], "x"), jax.P())
    ho.accelerate()
    try:
        lowered = jax.jit(call).lower(jax.ShapeDtypeStruct((2048, 1024), np.float16, sharding=one))
    finally:
        ho.accelerate(False)
    program = lowered.compile()
    assert len(hlo.calls(program)) == 1
    assert " gather(" not in program.as_text()


@pytest.mark.parametrize(
    ("call", "dtype", "shape", "in_batches"),
    [
        (jnp.sort, "float32", (16, 2**22), True),
        (jnp.argsort, "float32", (4096, 8192), False),
        (jnp.argsort, "bfloat16", (2**20, 1024), True),
        (lambda x: lax.sort_key_val(x, x[::-1]), "float32", (2**19, 1024), False),
        (lambda x: lax.sort((x, *[x[::-1], -x] * 2)), "float16", (256, 2**22), True),
        (lambda x: lax.top_k(x, 8), "float32", (4096, 2**17), True),
        (lambda x: lax.top_k(x, 2**19), "bfloat16", (256, 2**20), True),
    ],
    ids=["sort", "argsort", "many rows", "payload", "payloads", "small k", "large k"],
)
def test_the_switch_needs_little_more_memory_than_stock_jax(
    call, dtype, shape, in_batches, request
):
    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], "x"), jax.P())

    def memory_and_text():
        program = jax.jit(call).lower(jax.ShapeDtypeStruct(shape, dtype, sharding=one)).compile()
        sizes = program.memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes, program.as_text()

    stock, _ = memory_and_text()
    request.addfinalizer(lambda: ho.accelerate(False))
    ho.accelerate()
    ours, text = memory_and_text()
    assert "jax_halfops_top_k" in text
    assert (" while(" in text) == in_batches
    assert ours <= 1.25 * stock + 256e6
