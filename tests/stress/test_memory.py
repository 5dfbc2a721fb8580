"""Nothing leaks, and running out of memory is survived. Other users of the GPU upset the first."""

import ctypes
import gc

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


def usage():
    gc.collect()
    return np.array([jax.devices()[0].memory_stats()["bytes_in_use"], device_bytes(), heap_bytes()])


def growth_by_case(each, inputs, runs):
    """The bytes that the heap gains in a run of each case alone, to say which of them leaks."""
    lines = []
    for case, operands in zip(each, inputs, strict=True):
        for _ in range(2):
            gc.collect()
            before = heap_bytes()
            for _ in range(runs):
                jax.block_until_ready(case.jitted(*operands))
        gc.collect()
        lines.append(f"{(heap_bytes() - before) / runs:7.1f} bytes a run in {case.name}")
    return "\n".join(lines)


def test_100_000_calls_leak_nothing(harness):
    each = cases.one_of_each()
    inputs = jax.device_put([case.draw(np.random.default_rng(0)) for case in each])
    every_op = jax.jit(
        lambda inputs: [case.function(*x) for case, x in zip(each, inputs, strict=True)],
        compiler_options=cases.NO_GRAPHS,
    )
    program, calls = every_op.lower(inputs).compile(), harness.variable("calls")

    # The first pass is a warm-up: under any program, JAX's heap grows for thousands of runs.
    for _ in range(2):
        readings, calls.value, runs = [usage()], 0, 0
        for tenth in range(1, 11):
            while calls.value < CALLS * tenth / 10:
                jax.block_until_ready(program(inputs))
                runs += 1
            readings.append(usage())
        # A leak is a slope here, and a buffer that grew once is a step.
        print("the heap's growth in each tenth:", np.diff(readings, axis=0)[:, 2])
    pool, device, heap = readings[-1] - readings[0]
    print(f"growth in bytes: XLA's pool {pool}, the device {device}, the host's heap {heap}")
    assert pool <= 0
    assert device <= 0
    # Any one handler would lose this much, with a block a call.
    assert heap < runs * SMALLEST_BLOCK, growth_by_case(each, inputs, runs)


def test_calls_work_after_running_out_of_memory():
    column = jnp.ones((1 << 20, 8), jnp.float16)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):  # The result would take 2 TiB.
        ho.batched_dot(
            column, column, transpose_b=True, implementation="native"
        ).block_until_ready()
    for case in cases.one_of_each():
        case.compare(np.random.default_rng(0))
