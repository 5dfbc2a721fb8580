"""Whether a checkpoint's arrays make matrices of a format, and with which blocks."""

import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jax_halfops._core.arguments import describe
from jax_halfops._quantized import blocks, formats
from jax_halfops._quantized.blocks import Blocking
from jax_halfops._quantized.formats import LARGEST_ZERO, PACKED_RUN, Format


def shape(format: Format, values: Any, rank: int) -> tuple[Any, ...]:
    """That of the matrices."""
    words = math.prod(values.shape[rank - 1 :])
    return *values.shape[: rank - 1], words * formats.per_word(format, values.dtype)


def _cure(format: Format, dtype: np.dtype) -> str:
    """Only integers may be raw bytes. A view would give another float type's bits new values."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return "call ho.quantize on the plain weights"
    if formats.is_packed(format):
        return (
            "use .view('uint8') on packed words, and pack single codes with the lowest nibble first"
        )
    if format == "fp8":
        return "use .view(jnp.float8_e4m3fn) on raw bytes"
    return "use .view('int8') on raw bytes, and subtract the zero point of unsigned codes"


def dtypes(who: str, format: Format, values: Any, scales: Any, zeros: Any) -> None:
    """`who` opens the message, here and below."""
    if values.dtype not in (allowed := formats.VALUE_DTYPES[format]):
        raise TypeError(
            f"{who}: {format} values must be {' or '.join(map(str, allowed))}, got "
            f"{describe(values)}; {_cure(format, values.dtype)}"
        )
    if format == "mxfp4" and scales.dtype not in formats.EXPONENT_DTYPES:
        raise TypeError(
            f"{who}: mxfp4 scales must be uint8 or float8_e8m0fnu, got {describe(scales)}; pass "
            "the checkpoint's bytes, in which s means 2^(s - 127)"
        )
    is_float = jnp.issubdtype(scales.dtype, jnp.floating)
    if format != "mxfp4" and not is_float:
        raise TypeError(
            f"{who}: {format} scales must be floats, got {describe(scales)}; cast them to float32, "
            "or use .view(jnp.float8_e8m0fnu) if they are exponent bytes"
        )
    if zeros is not None and format != "int4":
        raise ValueError(f"{who}: only int4 has zeros, but the format is {format}; leave them out")
    if zeros is not None and not jnp.issubdtype(zeros.dtype, jnp.integer):
        raise TypeError(
            f"{who}: zeros must be integers, got {describe(zeros)}; cast them to int8 if they are "
            "whole numbers, and else use ho.quantize on the plain weights"
        )


def zero_points(who: str, zeros: Any) -> None:
    """Only where their values are at hand."""
    is_concrete = isinstance(zeros, jax.Array) and not isinstance(zeros, jax.core.Tracer)
    if not (isinstance(zeros, np.ndarray) or (is_concrete and zeros.is_fully_addressable)):
        return
    if jnp.iinfo(zeros.dtype).max <= LARGEST_ZERO or not zeros.size:
        return
    on_host = jax.device_get(zeros)
    least, most = int(on_host.min()), int(on_host.max())
    if max(-least, most) > LARGEST_ZERO:
        raise ValueError(
            f"{who}: zeros must lie from {-LARGEST_ZERO} to {LARGEST_ZERO}, but {describe(zeros)} "
            f"holds {least} to {most}; unpack them to one for each scale, and add 8 to signed ones "
            "before you cast them, since the codes are 0 to 15"
        )


def shapes(who: str, format: Format, values: Any, scales: Any, zeros: Any) -> tuple[Any, ...]:
    """Checks all but the blocks, and gives the shape of the matrices."""
    got, rank = f"values is {describe(values)} and scales is {describe(scales)}", scales.ndim
    has_runs = (
        formats.is_packed(format)
        and values.ndim == rank + 1
        and values.shape[-1] * formats.per_word(format, values.dtype) == PACKED_RUN
    )
    if rank < 2 or values.ndim - has_runs != rank or values.shape[: rank - 2] != scales.shape[:-2]:
        raise ValueError(
            f"{who}: {got}, but matrices [...,outputs,inputs] need scales of their own rank and "
            "leading sizes; use scales[..., None] for a scale per row, and scales[..., None, None] "
            "for one per matrix"
        )
    matrices = shape(format, values, rank)
    if any(map(jax.export.is_symbolic_dim, matrices[-2:] + scales.shape[-2:])):
        raise ValueError(f"{who}: {got}, but only leading sizes may be symbolic; fix the others")
    if formats.is_packed(format) and matrices[-1] % PACKED_RUN:
        raise ValueError(
            f"{who}: values is {describe(values)}, which packs {matrices[-1]} inputs, but {format} "
            f"needs a multiple of {PACKED_RUN}; pack along the last axis, and pad it"
        )
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(
            f"{who}: zeros is {describe(zeros)}, but scales is {describe(scales)}; unpack the "
            "zeros to one integer for each scale"
        )
    return matrices


def blockings(
    who: str, format: Format, matrices: tuple[Any, ...], scales: Any
) -> tuple[Blocking, Blocking]:
    """Along the outputs and the inputs."""
    outputs, inputs = matrices[-2:]
    if format == "mxfp4":
        if scales.shape[-2:] != (outputs, inputs // PACKED_RUN):
            raise ValueError(
                f"{who}: mxfp4 has a scale for each {PACKED_RUN} inputs of a row, but scales is "
                f"{describe(scales)}; for {outputs} outputs and {inputs} inputs, pass "
                f"[...,{outputs},{inputs // PACKED_RUN}]"
            )
        return Blocking.of(outputs, 1), Blocking.of(inputs, PACKED_RUN)

    def along(side: str, length: int, count: int) -> Blocking:
        if count in (fitting := blocks.candidates(length)):
            return fitting[count]
        cure = "pass matrices that were quantized apart as a pair, and " * (side == "outputs")
        raise ValueError(
            f"{who}: scales is {describe(scales)}, but no block cuts {length} {side} into {count}. "
            f"A block is the whole side or a power of two, which gives one of {sorted(fitting)}; "
            f"{cure}check that both arrays are [...,outputs,inputs]"
        )

    return along("outputs", outputs, scales.shape[-2]), along("inputs", inputs, scales.shape[-1])


def unchanged(
    who: str, recorded: tuple[Blocking, Blocking], matrices: tuple[Any, ...], scales: Any
) -> None:
    """Refuses arrays that were cut or joined inside a block."""
    sides = zip(("outputs", "inputs"), recorded, matrices[-2:], scales.shape[-2:], strict=True)
    for side, blocking, length, count in sides:
        if not blocking.fits(length, count):
            was = f"blocks of {blocking.size}, the last of {blocking.last}"
            raise ValueError(
                f"{who}: its {length} {side} and their {count} scales no longer match, since it "
                f"was made with {was if blocking.size else 'one block'}; slice, shard and join "
                "its arrays only between whole blocks, and pass a gate and an up matrix that were "
                "quantized apart as a pair"
            )
