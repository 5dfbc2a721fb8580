"""What ragged_dot becomes: which calls it makes, and how much memory it takes."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32
from lowering import lowered, targets

import jax_halfops as ho
from jax_halfops._core import extension
from jax_halfops._quantized import native as quantized
from jax_halfops._ragged import native
from jax_halfops._ragged.layout import Kind
from jax_halfops._ragged.native import TARGET
from ragged import oracle
from ragged.oracle import both_passes

needs_the_kernel = pytest.mark.skipif(TARGET not in extension.TARGETS, reason="NVIDIA only")


def operands(m=4096, k=64, n=128, groups=16, dtype=BF16, result=None):
    types = [((m, k), dtype), ((groups, k, n), dtype), ((m, n), result or dtype), ((groups,), "i")]
    return [jax.ShapeDtypeStruct(*x) for x in types]


@needs_the_kernel
def test_both_passes_are_three_calls_and_no_copy():
    text = lowered(both_passes, *operands())
    assert targets(text) == [TARGET] * 3
    assert not any(f"stablehlo.{x}" in text for x in ("transpose", "dot", "while"))


@needs_the_kernel
@pytest.mark.parametrize(
    ("dtype", "result", "options", "calls"),
    [
        (BF16, F32, {}, 3),
        (BF16, F32, {"precision": "highest"}, 1),
        (F16, F32, {}, 3),
        (F32, F32, {}, 3),
        (F32, F32, {"precision": jax.lax.DotAlgorithmPreset.TF32_TF32_F32}, 3),
        (F32, F32, {"precision": "highest"}, 0),
        (BF16, BF16, {"implementation": "xla"}, 0),
    ],
)
def test_which_types_run_the_kernel(dtype, result, options, calls):
    call = functools.partial(both_passes.__wrapped__, preferred_element_type=result, **options)
    assert len(targets(lowered(call, *operands(dtype=dtype, result=result)))) == calls


@needs_the_kernel
@pytest.mark.parametrize(
    ("shape", "is_cast"),
    [
        pytest.param((8, 2048, 768, 16), False, id="decoding"),
        pytest.param((16384, 2048, 768, 16), False, id="a small gain"),
        pytest.param((16384, 256, 768, 4), True, id="a small gain for a small copy"),
        pytest.param((16384, 8192, 64, 8), True, id="narrow"),
        pytest.param((300, 16384, 192, 6), True, id="a long sum"),
        pytest.param((300, 65536, 192, 6), False, id="a large copy"),
        pytest.param((8, 2048, 776, 64), True, id="misaligned"),
    ],
)
def test_one_byte_matrices_are_cast_only_where_that_pays(shape, is_cast):
    lhs, rhs, _, sizes = operands(*shape)
    text = lowered(ho.ragged_dot, lhs, rhs.update(dtype=np.int8), sizes)
    assert targets(text) == [TARGET if is_cast else quantized.TARGET]


@needs_the_kernel
def test_half_rows_beside_float32_matrices_get_their_gradient_with_no_cast():
    def gradient(lhs, rhs, cotangent, sizes):
        return both_passes.__wrapped__(lhs, rhs, cotangent, sizes, preferred_element_type=F32)[1]

    lhs, *rest = operands(dtype=F32)
    text = lowered(gradient, lhs.update(dtype=BF16), *rest)
    assert targets(text) == [TARGET]
    assert "4096x64xf32" not in text


@needs_the_kernel
def test_a_bias_costs_no_pass_over_the_result():
    lhs, rhs, cotangent, sizes = operands()
    bias = jax.ShapeDtypeStruct((16, 128), BF16)
    text = lowered(oracle.both_passes_with_bias, lhs, rhs, cotangent, bias, sizes)
    assert targets(text) == [TARGET] * 4
    assert not re.search(r"stablehlo\.(add|gather|scatter).*4096x128", text)


@pytest.mark.parametrize("kind", Kind)
def test_the_kernels_scratch_stays_under_32_mib(kind):
    sides = [1, 9, 1000, 2**15, 2**30, *jax.export.symbolic_shape("b")]
    most = max(native.scratch_bytes(kind, *x) for x in itertools.product(sides, repeat=3))
    assert 16 << 20 < most < 32 << 20


@pytest.mark.parametrize(
    "shape", [(2**16, 2048, 1024, 128), (2**20, 8, 512, 256), (64, 4096, 4096, 64)], ids=str
)
def test_the_xla_form_makes_no_large_copy_for_each_group(shape):
    given = operands(*shape, F32)
    call = jax.jit(functools.partial(both_passes, implementation="xla"))
    memory = call.lower(*given).compile().memory_analysis()
    m, k, n, _ = shape
    assert memory.temp_size_in_bytes < 4 * m * (k + n) * 2 + (1 << 30)


@needs_the_kernel
@pytest.mark.parametrize(
    ("shape", "options", "sorts"),
    [
        ((256, 5000, 8, 2), {}, False),
        ((256, 5000, 8, 2), {"implementation": "native"}, True),
        ((4096, 1024, 512, 16), {}, True),
    ],
    ids=["narrow", "asked for", "wide"],
)
def test_a_vmap_sorts_its_rows_only_where_that_pays(shape, options, sorts):
    batch = (x.update(shape=(2, *x.shape)) for x in operands(*shape))
    text = lowered(jax.vmap(functools.partial(both_passes.__wrapped__, **options)), *batch)
    assert ("jax_halfops_move_v1" in targets(text)) == sorts


@needs_the_kernel
def test_a_vmap_may_sort_its_forward_product_but_not_its_gradient():
    batch = [x.update(shape=(2, *x.shape)) for x in operands(800, 7608, 16, 10, F32)]

    def sorts(index):
        def call(lhs, rhs, cotangent, sizes):
            y, pullback = jax.vjp(lambda x: jax.vmap(ho.ragged_dot)(x, rhs, sizes), lhs)
            return (y, *pullback(cotangent))[index]

        return "jax_halfops_move_v1" in targets(lowered(call, *batch))

    assert [sorts(0), sorts(1)] == [True, False]


@needs_the_kernel
def test_a_sorted_vmap_reads_transposed_matrices_as_they_are_stored():
    lhs, rhs, _, sizes = (x.update(shape=(2, *x.shape)) for x in operands(4096, 512, 512))
    text = lowered(jax.vmap(lambda x, w, sizes: ho.ragged_dot(x, w.mT, sizes)), lhs, rhs, sizes)
    assert re.findall(r"kind = (\d)", text) == [str(int(Kind.TRANSPOSED))]


def test_the_gradient_of_weights_that_a_batch_shares_is_made_once():
    lhs, rhs, _, sizes = operands(512, groups=7)

    def loss(rhs, lhs, sizes):
        return jax.vmap(ho.ragged_dot, (0, None, 0))(lhs, rhs, sizes).sum()

    batch = (np.zeros((5, *x.shape), x.dtype) for x in (lhs, sizes))
    text = str(jax.make_jaxpr(jax.grad(loss))(rhs, *batch))
    assert "[7,64,128]" in text
    assert not any(x in text for x in ("[5,7,64,128]", "[35,64,128]"))
