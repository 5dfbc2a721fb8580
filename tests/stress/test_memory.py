"""Nothing leaks, and running out of memory is survived. Other users of the GPU upset the first."""

import ctypes
import gc
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


def usage(run):
    """XLA holds about 100 bytes for each run of any program, and frees them every five seconds or
    so. The heap therefore counts at its lowest, while `run` goes on for two such periods."""
    gc.collect()
    heap, deadline = heap_bytes(), time.monotonic() + 12
    while time.monotonic() < deadline:
        run()
        heap = min(heap, heap_bytes())
    return np.array([jax.devices()[0].memory_stats()["bytes_in_use"], device_bytes(), heap])


def test_100_000_calls_leak_nothing(harness):
    each = cases.one_of_each()
    inputs = jax.device_put([case.draw(np.random.default_rng(0)) for case in each])
    every_op = jax.jit(
        lambda inputs: [case.function(*x) for case, x in zip(each, inputs, strict=True)],
        compiler_options=cases.NO_GRAPHS,
    )
    program, calls = every_op.lower(inputs).compile(), harness.variable("calls")

    def run():
        jax.block_until_ready(program(inputs))

    while calls.value < CALLS / 5:  # Under any program, JAX's heap grows for the first runs.
        run()
    before, calls.value, runs = usage(run), 0, 0
    while calls.value < CALLS:
        run()
        runs += 1
    pool, device, heap = usage(run) - before
    print(f"growth in bytes: XLA's pool {pool}, the device {device}, the host's heap {heap}")
    assert pool <= 0
    assert device <= 0
    # Any one handler would lose twice this much, with a block a call.
    assert heap < runs * SMALLEST_BLOCK / 2


def test_calls_work_after_running_out_of_memory():
    column = jnp.ones((1 << 20, 8), jnp.float16)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):  # The result would take 2 TiB.
        ho.batched_dot(
            column, column, transpose_b=True, implementation="native"
        ).block_until_ready()
    for case in cases.one_of_each():
        case.compare(np.random.default_rng(0))
