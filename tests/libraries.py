"""Imports libraries that lag behind JAX's releases."""

import pytest


def import_nnx():
    """Flax 0.12.12's NNX imports a private name that JAX 0.12.2 lacks. CI also runs these tests on
    the oldest JAX, where it requires the import to work."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
