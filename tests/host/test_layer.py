"""The host layer runs a correct kernel correctly, and notices each kind of mistake."""

import os
import subprocess
import sys

import jax
import pytest

from host import layer, probe


@pytest.fixture(scope="module")
def is_right(host):
    return probe.load(host)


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


@pytest.mark.parametrize(
    ("fault", "largest", "message"),
    [
        ("cluster diverges", 2, "cluster diverged"),
        ("cluster exits early", 2, "no running block"),
        ("cluster", 1, "do not make clusters of 2"),
    ],
)
def test_a_mistake_in_a_cluster_is_an_error(host, is_right, fault, largest, message):
    with host.using(cluster=largest), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        is_right(fault)


def test_shared_memory_ends_at_the_vendors_limit(host, is_right):
    _, limit = layer.VENDORS[host.vendor]
    assert is_right(shared_bytes=limit)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"exceed the limit of {limit}"):
        is_right(shared_bytes=limit + 1)


@pytest.mark.parametrize(
    ("fault", "right"),
    [
        ("copy, wait for all", True),
        ("copy, wait for its group", True),
        ("copy, no wait", False),
        ("copy, no commit", False),
        ("copy, wait for too few groups", False),
        ("copy over data in use", False),
    ],
)
def test_an_asynchronous_copy_lands_only_at_its_wait(host, is_right, fault, right):
    if host.vendor != "cuda":
        pytest.skip("only NVIDIA's kernels copy asynchronously")
    with host.using(misalignment=0):  # The probe copies whole chunks.
        assert is_right(fault) == right


def test_a_result_starts_as_garbage(is_right):
    assert is_right()
    assert not is_right("result unwritten")


@pytest.mark.sanitizer(None)
def test_a_missing_barrier_gives_a_wrong_result(is_right):
    assert not is_right("no barrier")


@pytest.mark.sanitizer(None)
@pytest.mark.parametrize("fault", ["shared overrun", "buffer overrun"])
def test_a_write_past_the_end_is_an_error(is_right, fault):
    with pytest.raises(jax.errors.JaxRuntimeError, match="wrote outside"):
        is_right(fault)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        pytest.param(fault, report, marks=pytest.mark.sanitizer(sanitizer))
        for sanitizer, fault, report in [
            ("address", "shared overrun", "heap-buffer-overflow"),
            ("address", "read past the end", "heap-buffer-overflow"),
            ("address", "wide shift", "shift exponent 32 is too large"),
            ("thread", "no barrier", "data race"),
            ("thread", "shuffle for SyncLanes", "data race"),
        ]
    ],
)
def test_the_sanitizer_reports_a_mistake(host, fault, report):
    done = subprocess.run(
        [sys.executable, "-m", "host.probe", host.vendor, host.sanitizer, fault],
        cwd=layer.SOURCE.parent,
        env=dict(os.environ, JAX_PLATFORMS="cpu"),
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert report in done.stderr
    assert "probes.cc" in done.stderr
