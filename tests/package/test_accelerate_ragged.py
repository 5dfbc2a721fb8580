"""accelerate reaches every lax.ragged_dot that the kernels serve, and no other."""

import functools
import inspect
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from lowering import lowered, needs_kernels, targets
from ragged import oracle

import jax_halfops as ho
from jax_halfops._core import extension
from jax_halfops._quantized import native as quantized
from jax_halfops._ragged import stock
from jax_halfops._ragged.layout import Kind
from jax_halfops._ragged.native import TARGET

SIZES = np.int32([20, 0, 9, 1])
needs_the_kernel = pytest.mark.skipif(TARGET not in extension.TARGETS, reason="NVIDIA only")


@pytest.fixture(autouse=True)
def _accelerated(monkeypatch):
    monkeypatch.setattr(stock, "_is_faster", lambda *_, **__: True)  # The products here are tiny.
    ho.accelerate()
    yield
    ho.accelerate(False)
    ho.accelerate_top_k(False)


def operands(dtype=BF16):
    return *oracle.operands(np.random.default_rng(0), 32, 12, 16, 4, dtype), SIZES


def both_passes(lhs, rhs, cotangent, sizes, **options):
    y, pullback = jax.vjp(lambda *x: lax.ragged_dot(*x, sizes, **options), lhs, rhs)
    return y, *pullback(cotangent.astype(y.dtype))


@pytest.mark.native
@pytest.mark.mma
@pytest.mark.parametrize(("dtype", "result"), [(BF16, None), (F16, None), (BF16, F32)])
def test_lax_ragged_dot_and_both_gradients_run_our_kernel(dtype, result):
    call = functools.partial(both_passes, preferred_element_type=result)
    assert targets(lowered(call, *operands(dtype))) == [TARGET] * 3
    oracle.assert_exact(jax.jit(call)(*operands(dtype)), oracle.all_three(*operands(dtype)))


@needs_the_kernel
def test_turning_it_off_restores_the_program_of_a_process_that_never_had_it():
    program = (
        f"import jax; from jax import lax\n{inspect.getsource(both_passes)}"
        "shapes = [(32, 12), (4, 12, 16), (32, 16)]\n"
        "x = [*(jax.numpy.ones(x, 'bfloat16') for x in shapes), jax.numpy.ones(4, 'int32')]\n"
        f"print(jax.jit(both_passes).trace(*x).lower(lowering_platforms=({extension.PLATFORM!r},))"
        ".as_text(), end='')"
    )
    theirs = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert targets(lowered(both_passes, *operands())) == [TARGET] * 3
    ho.accelerate(False)
    assert lowered(both_passes, *operands()) == theirs


@pytest.mark.mma
@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("precision", [None, "highest"])
def test_float32_runs_our_kernel_unless_its_precision_needs_our_xla_form(precision):
    call = functools.partial(both_passes, precision=precision)
    text = jax.jit(call).lower(*operands(F32)).as_text(debug_info=True)
    assert targets(text) == [TARGET] * 3 * (precision is None)
    assert bool(re.search("ragged_dot_(masked|all_groups|tiled)", text)) == bool(precision)
    oracle.assert_exact(jax.jit(call)(*operands(F32)), oracle.all_three(*operands(F32)))


@pytest.mark.mma
@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("batch", [(1,), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("outer", ["vmap", "vjp"])
def test_vmap_and_its_gradients_run_our_kernel(batch, outer):
    rng = np.random.default_rng(0)
    members = [
        [*oracle.operands(rng, 32, 12, 16, 4), rng.permutation(SIZES)] for _ in np.ndindex(batch)
    ]

    def stacked(each):
        return [np.reshape(x, (*batch, *x[0].shape)) for x in zip(*each, strict=True)]

    def mapped(function):
        return functools.reduce(lambda f, _: jax.vmap(f), batch, function)

    def of_mapped(lhs, rhs, cotangent, sizes):
        y, pullback = jax.vjp(lambda *x: mapped(lax.ragged_dot)(*x, sizes), lhs, rhs)
        return y, *pullback(cotangent)

    call = mapped(both_passes) if outer == "vmap" else of_mapped
    assert targets(lowered(call, *stacked(members))).count(TARGET) == 3
    expected = stacked(oracle.all_three(*x) for x in members)
    oracle.assert_exact(jax.jit(call)(*stacked(members)), expected)


@pytest.mark.mma
@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("narrow", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_byte_matrices_and_the_rows_gradient_run_our_kernel(narrow, is_transposed):
    lhs, rhs, cotangent = oracle.operands(np.random.default_rng(0), 32, 32, 48, 4)
    stored = (rhs.mT if is_transposed else rhs).astype(F32).astype(jax.numpy.dtype(narrow))

    def call(lhs, w, cotangent):
        w = w.mT if is_transposed else w
        y, pullback = jax.vjp(lambda x: lax.ragged_dot(x, w, SIZES), lhs)
        return y, *pullback(cotangent)

    assert targets(lowered(call, lhs, stored, cotangent)) == [quantized.TARGET] * 2
    expected = oracle.all_three(lhs, rhs, cotangent, SIZES)[:2]
    oracle.assert_exact(jax.jit(call)(lhs, stored, cotangent), expected)


def by_int8(lhs, rhs, _, sizes):
    return lax.ragged_dot(lhs, rhs.astype("int8"), sizes)  # With a side of 12.


def with_shared_sizes(lhs, rhs, _, sizes):
    numbers = lax.RaggedDotDimensionNumbers((((2,), (2,)), ((0,), (0,))), [1], [1])
    return lax.ragged_dot_general(lhs[None], rhs[None], sizes, numbers)


def with_algorithm(lhs, rhs, _, sizes):
    return lax.ragged_dot(lhs, rhs, sizes, lax.DotAlgorithmPreset.BF16_BF16_F32)


@pytest.mark.parametrize(
    ("call", "dtype", "platform"),
    [
        (by_int8, BF16, "cuda"),
        (both_passes, BF16, "rocm"),
        (both_passes, BF16, "cpu"),
        (with_shared_sizes, BF16, "cuda"),
        (with_algorithm, BF16, "cuda"),
    ],
)
def test_other_cases_get_the_stock_program(call, dtype, platform):
    ours = lowered(call, *operands(dtype), platform=platform)
    ho.accelerate(False)
    assert not targets(ours)
    assert ours == lowered(call, *operands(dtype), platform=platform)


@needs_the_kernel
@pytest.mark.parametrize(
    ("shape", "is_taken"),
    [
        ((32768, 2048, 1024, 64), True),
        ((8, 2048, 1536, 128), True),
        ((128, 768, 2048, 128), True),
        ((16384, 2048, 16, 8), True),
        ((16, 64, 64, 1), False),
        ((2**17, 8, 304, 2), False),
    ],
    ids=str,
)
def test_a_product_is_left_to_jax_where_that_is_as_fast(shape, is_taken, monkeypatch):
    monkeypatch.undo()
    jax.clear_caches()
    m, k, n, groups = shape
    types = [((m, k), BF16), ((groups, k, n), BF16), ((groups,), np.int32)]
    text = lowered(lax.ragged_dot, *(jax.ShapeDtypeStruct(*x) for x in types))
    assert bool(targets(text)) == is_taken


@needs_the_kernel
@pytest.mark.parametrize(
    ("made", "dtype"),
    [(lambda w: w.astype(BF16), F32), (lambda w: w.swapaxes(0, 1), BF16)],
    ids=["cast", "groups second"],
)
@pytest.mark.parametrize(("m", "is_taken"), [(8, False), (8192, True)])
def test_matrices_that_we_would_have_to_copy_need_many_rows(made, dtype, m, is_taken, monkeypatch):
    monkeypatch.undo()
    jax.clear_caches()
    types = [((m, 256), BF16), ((256, 256, 2048), dtype), ((256,), np.int32)]
    text = lowered(
        lambda x, w, sizes: lax.ragged_dot(x, made(w), sizes),
        *(jax.ShapeDtypeStruct(*x) for x in types),
    )
    assert bool(targets(text)) == is_taken


@needs_the_kernel
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_transposed_matrices_take_the_transposed_kernel_across_functions(wrap):
    lhs, rhs, _, sizes = operands()
    text = lowered(lambda x, w: wrap(lax.ragged_dot)(x, w.mT, sizes), lhs, rhs.mT)
    assert re.findall(r"kind = (\d)", text) == [str(int(Kind.TRANSPOSED))]


@needs_the_kernel
def test_the_switches_are_independent():
    def reached():
        text = lowered(lambda *x: lax.top_k(both_passes(*x)[0], 2), *operands())
        return {name.removeprefix("jax_halfops_") for name in targets(text)}

    ho.accelerate_top_k()
    ho.accelerate_top_k(False)
    assert reached() == {"ragged_dot_v2", "top_k_v2"}
    ho.accelerate_top_k()
    ho.accelerate(False)
    assert reached() == {"top_k_v2"}
    ho.accelerate_top_k(False)
    assert not reached()


@needs_kernels
def test_our_xla_implementation_stays_xla():
    call = functools.partial(oracle.both_passes, implementation="xla")
    assert not targets(lowered(call, *operands()))


@needs_the_kernel
def test_an_export_for_several_platforms_runs_on_the_cpu():
    options = {"platforms": [extension.PLATFORM, "cpu"], "disabled_checks": ho.export_checks()}
    exported = jax.export.export(jax.jit(both_passes), **options)(*operands())
    assert TARGET in exported.mlir_module()
    results = exported.call(*jax.device_put(operands(), jax.devices("cpu")[0]))
    oracle.assert_exact(results, oracle.all_three(*operands()))


@pytest.mark.mma
@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("kind", ["manual", "explicit"])
def test_sharded_columns_stay_on_their_devices(kind):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    lhs, rhs, _, sizes = operands(F16)
    call, columns = lax.ragged_dot, P(None, "x")
    if kind == "explicit":
        if jax.__version_info__ < (0, 10, 1):
            pytest.skip("lax.ragged_dot has no out_sharding")
        call = functools.partial(call, out_sharding=NamedSharding(mesh, columns))
    if kind == "manual":
        call = jax.shard_map(call, mesh=mesh, out_specs=columns, check_vma=False)
    specs = P(), P(None, None, "x"), P()
    placed = jax.device_put((lhs, rhs, sizes), tuple(NamedSharding(mesh, x) for x in specs))
    compiled = jax.jit(call).lower(*placed).compile()
    assert TARGET in compiled.as_text()
    assert "all-gather" not in compiled.as_text()
    oracle.assert_exact([compiled(*placed)], [oracle.product(lhs, rhs, sizes)])


def test_only_a_truth_value_is_taken():
    with pytest.raises(TypeError, match="accelerate: enabled must be True or False"):
        ho.accelerate("false")
