"""The host layer runs a correct kernel correctly, and notices each kind of mistake."""

import jax
import numpy as np
import pytest
from host import layer


@pytest.fixture(scope="module")
def is_right(host):
    """Runs the kernel of host/probes.cc, and tells whether its result is right."""
    handler = host.wrap(jax.ffi.pycapsule(host.library.halfops_probe))
    jax.ffi.register_ffi_target("probe", handler, platform="cpu")
    lanes, _ = layer.VENDORS[host.vendor]

    def run(fault="", threads=256, shared_bytes=1024):
        x = np.arange(threads, dtype=np.uint32) ** 2
        call = jax.ffi.ffi_call("probe", jax.ShapeDtypeStruct(x.shape, x.dtype))
        y = np.asarray(call(x, fault=fault, shared_bytes=np.int64(shared_bytes)))
        warps = x[::-1].reshape(-1, lanes)
        return np.array_equal(y, (warps + warps.sum(axis=1, keepdims=True)).ravel())

    return run


@pytest.mark.parametrize("threads", [64, 192, 256])
def test_a_correct_kernel_gives_the_right_result(is_right, threads):
    assert is_right(threads=threads)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"fault": "lane returns"}, "warp diverged.*thread 3 has returned"),
        ({"fault": "warp returns"}, "block diverged.*thread 0 has returned"),
        ({"fault": "divergent ballot"}, r"warp diverged.*probes.cc:\d+, but"),
        ({"fault": "misaligned chunk"}, "misaligned chunk"),
        ({"fault": "operand written"}, "wrote to an operand"),
        ({"threads": 320}, "exceed the kernel's bound of 256"),
        ({"threads": 48}, "not whole warps"),
    ],
)
def test_a_mistake_is_an_error_and_the_next_launch_works(is_right, mistake, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        is_right(**mistake)
    assert is_right()


def test_shared_memory_ends_at_the_vendors_limit(host, is_right):
    _, limit = layer.VENDORS[host.vendor]
    assert is_right(shared_bytes=limit)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"exceed the limit of {limit}"):
        is_right(shared_bytes=limit + 1)


def test_a_result_starts_as_garbage(is_right):
    assert is_right()
    assert not is_right("result unwritten")


@pytest.mark.unsanitized
def test_a_missing_barrier_gives_a_wrong_result(is_right):
    assert not is_right("no barrier")


@pytest.mark.unsanitized
@pytest.mark.parametrize("fault", ["shared overrun", "buffer overrun"])
def test_a_write_past_the_end_is_an_error(is_right, fault):
    with pytest.raises(jax.errors.JaxRuntimeError, match="wrote outside"):
        is_right(fault)
