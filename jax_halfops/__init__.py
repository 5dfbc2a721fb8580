"""Fast, exact half-precision operations for JAX on GPUs."""

from jax_halfops._accelerate import accelerate, accelerate_top_k
from jax_halfops._dense import dense
from jax_halfops._dot import batched_dot
from jax_halfops._dot_general import dot_general
from jax_halfops._experts import Routing, combine, dispatch
from jax_halfops._export import export_checks
from jax_halfops._gelu import fast_gelu
from jax_halfops._moe import moe
from jax_halfops._quantized import Quantized, quantize
from jax_halfops._ragged import ragged_dot
from jax_halfops._sample import filter_logits, sample
from jax_halfops._top_k import top_k

__all__ = [
    "Quantized",
    "Routing",
    "accelerate",
    "accelerate_top_k",
    "batched_dot",
    "combine",
    "dense",
    "dispatch",
    "dot_general",
    "export_checks",
    "fast_gelu",
    "filter_logits",
    "moe",
    "quantize",
    "ragged_dot",
    "sample",
    "top_k",
]
__version__ = "0.3.0"
