"""Lowers a function for the extension's platform, which needs no GPU."""

import re

import jax
import pytest

from jax_halfops._core import extension

needs_kernels = pytest.mark.skipif(extension.PLATFORM is None, reason="the extension did not load")
needs_cuda_build = pytest.mark.skipif(extension.PLATFORM != "cuda", reason="no kernels for CUDA")


def lowered(function, *operands, platform=extension.PLATFORM):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,)).as_text()


def targets(text):
    """Our custom calls in a lowered program, in order."""
    return re.findall(r"custom_call @(jax_halfops_\w+)", text)
