"""Runs each test body against both implementations, on several CPU devices, with strict types."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # xdist workers share the GPU.

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that would skip for want of a GPU",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "native: runs our kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("native"):  # noqa: SIM102
        if jax.default_backend() != "gpu":
            stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
            stop("JAX sees no GPU")


@pytest.fixture(scope="session", params=["xla", pytest.param("native", marks=pytest.mark.native)])
def implementation(request):
    return request.param
