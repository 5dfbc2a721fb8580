"""Fast, exact half-precision operations for JAX on GPUs."""

__version__ = "0.1.0"
