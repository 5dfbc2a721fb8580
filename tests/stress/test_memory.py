"""Nothing leaks, and running out of memory is survived. Other users of the GPU upset the first."""

import ctypes
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_halfops as ho
from stress import cases

pytestmark = pytest.mark.gpu

CALLS = 100_000
SMALLEST_BLOCK = 32  # The bytes that malloc takes for any request.


def heap_bytes():
    class Mallinfo(ctypes.Structure):
        _fields_ = [("each", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    fields = mallinfo().each
    return fields[4] + fields[7]  # In mappings of their own, and in the arenas.


def device_bytes():
    """Of the whole device, since cuBLAS and the driver allocate outside XLA's pool."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return total.value - free.value


def usage():
    gc.collect()
    return np.array([jax.devices()[0].memory_stats()["bytes_in_use"], device_bytes(), heap_bytes()])


def growth(function, inputs, runs):
    """Of XLA's pool, the device and the host's heap, once as many runs have filled every cache."""
    program = jax.jit(function, compiler_options=cases.NO_GRAPHS).lower(*inputs).compile()
    for _ in range(2):
        before = usage()
        for _ in range(runs):
            jax.block_until_ready(program(*inputs))
        grown = usage() - before
        print(f"\n  {runs} runs took {grown} more bytes", end="")
    return grown


def test_100_000_calls_leak_nothing(harness):
    each = cases.one_of_each()
    inputs = jax.device_put([case.draw(np.random.default_rng(0)) for case in each])

    def every_op(*inputs):
        return [case.function(*x) for case, x in zip(each, inputs, strict=True)]

    calls = harness.variable("calls")
    calls.value = 0
    results = jax.block_until_ready(jax.jit(every_op, compiler_options=cases.NO_GRAPHS)(*inputs))
    runs, calls.value = -(-CALLS // calls.value), 0
    pool, device, heap = growth(every_op, inputs, runs)
    assert calls.value >= 2 * CALLS
    assert pool <= 0
    assert device <= 0

    # What JAX itself keeps, when it runs a program with the same results as often, is not ours.
    stock = growth(lambda *results: jax.tree.map(lax.neg, results), results, runs)[2]
    if heap - max(stock, 0) >= runs * SMALLEST_BLOCK:  # One handler lost that much in each call.
        heaps = {c.name: growth(c.function, x, 500)[2] for c, x in zip(each, inputs, strict=True)}
        pytest.fail(f"the heap grew by {heap} bytes, and by {stock} with no call of ours: {heaps}")


def test_calls_work_after_running_out_of_memory():
    column = jnp.ones((1 << 20, 8), jnp.float16)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):  # The result would take 2 TiB.
        ho.batched_dot(
            column, column, transpose_b=True, implementation="native"
        ).block_until_ready()
    for case in cases.one_of_each():
        case.compare(np.random.default_rng(0))
