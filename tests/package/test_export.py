"""jax.export, the committed programs, and the persistent compilation cache."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from lowering import needs_kernels, targets
from sharding.cases import (
    assert_shards_match,
    dense_gelu,
    gelu,
    on_one_cpu,
    stock_dense_gelu,
    stock_gelu,
    stock_top_k,
    top_k,
    values,
    with_gradients,
)

import jax_halfops as ho
from jax_halfops._core import extension
from package import artifacts

# Ours, the same in stock JAX, and the operands' shapes.
OPS = {
    "top_k": (top_k, stock_top_k, ["b, 5000"]),
    "fast_gelu": (gelu, stock_gelu, ["b, t, 24", "24", "b, t, 24"]),
    "batched_dot": (ho.batched_dot, jax.numpy.matmul, ["b, 9, 7", "b, 7, 5"]),
    "dense": (dense_gelu, stock_dense_gelu, ["b, t, 96", "96, 80", "80"]),
}


def export(op, implementation, **options):
    ours, _, shapes = OPS[op]
    scope = jax.export.SymbolicScope()
    shapes = [jax.export.symbolic_shape(shape, scope=scope) for shape in shapes]
    function = jax.jit(functools.partial(ours, implementation=implementation))
    operands = (jax.ShapeDtypeStruct(shape, np.float16) for shape in shapes)
    return jax.export.export(function, **options)(*operands)


def assert_runs(exported, op, sizes, transform=with_gradients):
    _, stock, shapes = OPS[op]
    shapes = [[sizes.get(x) or int(x) for x in shape.split(", ")] for shape in shapes]
    operands = [values(shape, i) for i, shape in enumerate(shapes)]
    actual = jax.jit(transform(exported.call))(*operands)
    assert_shards_match(actual, on_one_cpu(transform(stock), *operands))


@pytest.mark.parametrize("op", OPS)
def test_an_op_and_its_gradient_round_trip_for_any_batch(op, implementation):
    checks = ho.export_checks() if implementation == "native" else ()
    exported = export(op, implementation, disabled_checks=checks)
    assert bool(targets(exported.mlir_module())) == (implementation == "native")
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_runs(loaded, op, {"b": 1, "t": 1}, transform=lambda function: function)
    assert_runs(loaded, op, {"b": 5, "t": 3})


@pytest.mark.parametrize("op", OPS)
def test_by_default_one_program_serves_the_cpu_and_gpus(op):
    platforms = ("cpu", extension.PLATFORM or "tpu")
    exported = export(op, None, platforms=platforms, disabled_checks=ho.export_checks())
    assert bool(targets(exported.mlir_module())) == bool(extension.PLATFORM)
    assert_runs(exported, op, {"b": 2, "t": 3}, transform=lambda function: function)


@pytest.mark.parametrize("op", ["fast_gelu", "batched_dot", "dense"])
@pytest.mark.parametrize("implementation", [None, pytest.param("native", marks=pytest.mark.native)])
def test_a_symbolic_size_may_turn_out_to_be_zero(op, implementation):
    w = values((24, 24), 1)

    def shifted(function, x, w, **options):
        x = x[:, :-1]
        operands = {"fast_gelu": (x, w[0], x), "batched_dot": (x, w), "dense": (x, w, w[0])}
        return function(*operands[op], **options)

    ours, stock = (
        with_gradients(functools.partial(shifted, f, **options))
        for f, options in zip(OPS[op], [{"implementation": implementation}, {}], strict=False)
    )
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 24"), np.float16)
    platforms = None if implementation == "native" else ("cpu", extension.PLATFORM or "tpu")
    options = {"platforms": platforms, "disabled_checks": ho.export_checks()}
    exported = jax.export.export(jax.jit(ours), **options)(x, w)
    for length in (1, 4):
        x = values((2, length, 24), 0)
        assert_shards_match(exported.call(x, w), on_one_cpu(stock, x, w))


@needs_kernels
@pytest.mark.parametrize("constraints", [[], ["s >= 2"]])
def test_products_are_ours_where_no_size_can_be_zero(constraints):
    def layer(x, w):
        return dense_gelu(x[:, :-1], w, w[0], implementation="native")

    x = jax.export.symbolic_shape("2, s, 64", constraints=constraints)
    exported = jax.export.export(
        jax.jit(with_gradients(layer)),
        platforms=[extension.PLATFORM],
        disabled_checks=ho.export_checks(),
    )(jax.ShapeDtypeStruct(x, np.float16), np.ones((64, 64), np.float16))
    assert any("dot" in name for name in targets(exported.mlir_module())) == bool(constraints)


@needs_kernels
def test_jax_refuses_our_calls_without_the_checks():
    with pytest.raises(ValueError, match="jax_halfops_top_k_v2"):
        export("top_k", "native", platforms=[extension.PLATFORM])


def test_the_checks_admit_no_other_call():
    x = jax.ShapeDtypeStruct((8,), np.float32)
    function = jax.jit(jax.ffi.ffi_call("another_library", x))
    with pytest.raises(ValueError, match="another_library"):
        jax.export.export(function, disabled_checks=ho.export_checks())(x)


@pytest.mark.skipif(extension.PLATFORM != "cuda", reason="only the CUDA build has every call")
def test_every_call_has_a_committed_program_and_none_is_withdrawn():
    assert {path.stem for path in artifacts.FOLDER.iterdir()} == extension.TARGETS


@pytest.mark.native
@pytest.mark.parametrize("target", sorted(extension.TARGETS))
def test_a_committed_program_still_runs(target):
    artifacts.check(target)


@pytest.mark.native
@pytest.mark.sanitizer(None)
def test_a_second_process_hits_the_compilation_cache(tmp_path, pytestconfig):
    tests = Path(__file__).parents[1]
    vendor = filter(None, [pytestconfig.option.host_kernels])
    command = [sys.executable, "-m", "package.cached_program", tmp_path, *vendor]
    first, second = (json.loads(subprocess.check_output(command, cwd=tests)) for _ in range(2))
    assert first["misses"] >= 2
    assert (second["hits"], second["misses"]) == (first["hits"] + first["misses"], 0)
    assert second["results"] == first["results"]
