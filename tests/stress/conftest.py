import tempfile

import pytest

from stress import harness as gpu_harness

HARNESS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--harness", metavar="PATH", help="harness.cc, if it is built already")
    parser.addoption("--seed", type=int, default=0, help="for the random comparisons")


def pytest_configure(config):
    if not config.option.host_kernels:
        with tempfile.TemporaryDirectory() as folder:
            path = config.option.harness or gpu_harness.build(folder)
            config.stash[HARNESS] = gpu_harness.Harness(path)


@pytest.fixture(scope="session")
def harness(pytestconfig):
    return pytestconfig.stash[HARNESS]
