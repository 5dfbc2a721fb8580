"""Each kernel for quantized matrices, asked for by name, on whole numbers."""

import functools

import numpy as np
import pytest
from dot.oracle import BF16, F16, F32
from moe import whole_numbers as layers

from jax_halfops._moe import api
from jax_halfops._moe.layout import Spec
from jax_halfops._quantized import native
from jax_halfops._ragged.native import Kernel
from quantized.oracle import Storage
from quantized.whole_numbers import Layer, Product, check

pytestmark = [pytest.mark.native, pytest.mark.mma]

FP8 = Storage("fp8", (128, 128), F32)
INT8 = Storage("int8", (1, None), F16)
INT4 = Storage("int4", (1, 32), BF16, "int32", "uint8")
MXFP4 = Storage("mxfp4", words="runs")


@pytest.fixture(
    params=[Kernel.PIPELINED, pytest.param(Kernel.SM90, marks=pytest.mark.gpu)],
    ids=lambda x: x.name.lower(),
)
def kernel(request):
    return request.param


@pytest.fixture(autouse=True)
def _asks_for(kernel, monkeypatch):
    monkeypatch.setattr(api, "Spec", functools.partial(Spec, kernel=kernel))
    monkeypatch.setattr(native, "call", functools.partial(native.call, kernel=kernel))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("storage", [FP8, INT8, INT4, MXFP4], ids=str)
def test_every_format_in_both_directions(rng, storage, dtype):
    """Both sides take several segments of scales, and end within a stage."""
    case = Product(storage, 70, 280, 288, 2, dtype, has_bias=dtype == F16, other_groups=1)
    check(rng, case)


@pytest.mark.parametrize("kernel", [Kernel.PIPELINED])
@pytest.mark.parametrize("rows", [7, 12, 19, 27])
@pytest.mark.parametrize("storage", [FP8, INT4, MXFP4], ids=str)
def test_every_number_of_eights(rng, storage, rows):
    check(rng, Product(storage, rows, 40, 416, 1))


@pytest.mark.parametrize("kernel", [Kernel.PIPELINED])
@pytest.mark.parametrize(("rows", "inputs"), [(4, 1056), (2, 2336), (2, 25_024)])
@pytest.mark.parametrize("storage", [FP8, INT8, INT4._replace(block=(1, 128)), MXFP4], ids=str)
def test_warps_split_long_sums(rng, storage, rows, inputs):
    """A split then starts within a segment of scales, and the longest take two runs."""
    check(rng, Product(storage, rows, 8, inputs, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("storage", [FP8, INT4], ids=str)
def test_tiles_of_every_height(rng, storage):
    check(rng, Product(storage, 900, 520, 1184, 9), draws=4)


@pytest.mark.gpu
def test_workers_claim_their_tiles(rng):
    check(rng, Product(MXFP4, 10_000, 1032, 1056, 7))


@pytest.mark.parametrize("transpose", [False, True])
def test_a_plain_array_gives_float32(rng, transpose):
    storage = Storage("int8", (None, None), None)
    check(rng, Product(storage, 40, 48, 80, 3, BF16, True, True, transpose=transpose))


@pytest.mark.gpu
@pytest.mark.parametrize("sides", [(8, 25_024), (25_000, 32)])
def test_sums_of_several_runs(rng, sides):
    check(rng, Product(MXFP4, 40, *sides, 2))


@pytest.mark.parametrize("kernel", [Kernel.FASTEST])
@pytest.mark.parametrize("sizes", [(20, 40, 96, 2), (2, 8, 2080, 1)], ids=str)
def test_arrays_at_odd_addresses(rng, host, sizes):
    with host.using(misalignment=1):
        check(rng, Product(INT4, *sizes))


@pytest.mark.parametrize(
    ("tokens", "arrangement", "storage"),
    [
        (3, "halves", MXFP4),
        (9, "pair", FP8),
        (9, "interleaved", MXFP4),
        (70, "interleaved", INT4),
        (70, "halves", INT8),
    ],
    ids=str,
)
def test_a_layer(rng, tokens, arrangement, storage):
    plain = layers.Layer(tokens, 96, 160, 3, 2, BF16, arrangement, transpose=True)
    check(rng, Layer(plain, storage, storage))
