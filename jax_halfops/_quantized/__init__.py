from jax_halfops._quantized.matrices import Quantized
from jax_halfops._quantized.rounding import quantize

__all__ = ["Quantized", "quantize"]
