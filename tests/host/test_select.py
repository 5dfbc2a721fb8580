"""csrc/select/ and the divisor, through select.cc, which includes no op."""

import ctypes
import random

import jax
import numpy as np
import pytest
from top_k.oracle import assert_same, expected, hard_rows


@pytest.fixture(scope="module")
def select(host):
    handler = host.wrap(jax.ffi.pycapsule(host.library.halfops_select))
    jax.ffi.register_ffi_target("select", handler, platform="cpu")

    def run(x, k, largest=True):
        """The sorted values and indices of the last row, and the list that they came from."""
        types = [jax.ShapeDtypeStruct((k,), dtype) for dtype in (x.dtype, np.int32, np.uint32)]
        return jax.ffi.ffi_call("select", types)(x, largest=largest, filler=np.uint32(0))

    return run


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (61, 33), (1001, 100), (2049, 256), (5003, 700)])
def test_the_list_ascends_and_its_sort_is_stable(select, n, k, dtype):
    rows = np.stack(list(hard_rows(n, k, dtype).values()))
    for i in range(1, len(rows) + 1):  # With an odd n, each row starts at another alignment.
        *results, places = select(rows[:i], k, largest=i % 2 == 0)
        values, indices = expected(rows[i - 1], k, largest=i % 2 == 0)
        assert_same(results, (values, indices))
        np.testing.assert_array_equal(np.diff(np.asarray(places)), np.diff(np.sort(indices)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_keys_are_in_total_order_on_every_half(select, dtype):
    every = np.random.default_rng(0).permutation(2**16)
    for bits in every.reshape(-1, 4096):
        values, indices, _ = select(bits.astype(np.uint16).view(dtype)[None], 4096)
        order = np.argsort(np.where(bits < 2**15, -bits, bits))
        np.testing.assert_array_equal(indices, order)
        np.testing.assert_array_equal(np.asarray(values).view(np.uint16), bits[order])


def test_slots_past_the_row_get_the_filler(select):
    values, indices, _ = select(np.float32([[1, 3, 2]]), 5)
    assert (values.tolist(), indices.tolist()) == ([3, 2, 1, 0, 0], [1, 2, 0, 3, 3])


@pytest.mark.parametrize("bits", [32, 64])
def test_the_divisor_is_exact_up_to_the_largest_dividend(host, bits):
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int)
    quotient, top = signature(("halfops_quotient", host.library)), 2 ** (bits - 1) - 1
    rng = random.Random(0)
    for power in range(1, bits):
        for value in {
            2**power - 1,
            2 ** (power - 1),
            *(rng.randint(1, 2**power - 1) for _ in "1234"),
        }:
            last = top // value * value
            for x in (0, value - 1, value, last - 1, last, top, rng.randint(0, top)):
                assert quotient(x, value, bits) == x // value, (x, value)
