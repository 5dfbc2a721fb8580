"""The ranking of cuBLASLt's kernels, through cost.cc."""

import ctypes

import numpy as np
import pytest

# A tile and a cluster, each along n and along m.
SMALL, SHARED, LARGE = (128, 128, 1, 1), (128, 128, 2, 1), (256, 128, 2, 1)
UNKNOWN = (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("sizes", "generation", "tilings", "cheapest"),
    [
        pytest.param((1024, 2048, 2048), 9, [LARGE, SHARED], 1, id="fills the GPU"),
        pytest.param((1024, 2048, 2048), 9, [SMALL, SHARED], 1, id="shares its loads"),
        pytest.param((1536, 1536, 4096), 9, [SHARED, (192, 128, 2, 1)], 1, id="has one wave"),
        pytest.param((8192, 8448, 8192), 9, [SMALL, LARGE, SHARED], 1, id="is the least of three"),
        pytest.param((1024, 2048, 2048), 9, [(128, 128, 1, 2), SHARED], 0, id="a tie"),
        pytest.param((1024, 2048, 2048), 9, [UNKNOWN, SHARED], 0, id="the first is unknown"),
        pytest.param((1024, 2048, 2048), 9, [SMALL, UNKNOWN], 0, id="the other is unknown"),
        pytest.param((1024, 2048, 2048), 8, [LARGE, SHARED], 0, id="not Hopper"),
        pytest.param((1024, 2048, 2047), 9, [LARGE, SHARED], 0, id="misaligned"),
        pytest.param((1024, 2048, 256), 9, [LARGE, SHARED], 0, id="a short sum"),
    ],
)
def test_the_cheapest_kernel(host, sizes, generation, tilings, cheapest):
    table = np.ctypeslib.as_ctypes(np.array(tilings, np.intc))
    found = host.library.halfops_cheapest(*sizes, generation, ctypes.byref(table), len(tilings))
    assert found == cheapest
