"""Fast, exact half-precision operations for JAX on GPUs."""

from jax_halfops._gelu import fast_gelu

__all__ = ["fast_gelu"]
__version__ = "0.1.0"
