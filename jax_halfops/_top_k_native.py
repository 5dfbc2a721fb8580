"""top_k as our custom call."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_halfops import _top_k_parts, _top_k_xla
from jax_halfops._arguments import estimate

_TARGET = "jax_halfops_top_k_v1"

# Selecting by parts costs a caller whose rows are whole a second call. From these sizes of a part
# on, that adds about a quarter to the time.
_SHORTEST_PART = 8192
_ELEMENTS_PER_CANDIDATE = 128

# Up to this many elements, a large k gets the room to sort whole rows, which saves launches.
_SORTED_WHOLE = 2**20


def scratch_bytes(rows: int, n: int, k: int, dtype: np.dtype) -> int:
    """Scratch for each row, which is enough on any device and for any share of the rows.

    Exported programs freeze it, so it leaves the kernels room to change: a fifth of the row for
    group maxima and histograms, and for a large k, three lists of winners.
    """
    if n <= 4096:
        return 0
    if k > max(4096, n // 32) and rows * n <= _SORTED_WHOLE:
        return 16 * (n + 256)
    lists = 12 * k + 1024 if k > 2048 else 0
    return (n * dtype.itemsize // 5 + lists + 256) // 16 * 16


def _results(operand: Any, k: int) -> list[tuple[tuple[Any, ...], Any]]:
    """The shapes and dtypes of the values, the indices and the scratch."""
    *rows, n = operand.shape
    scratch = scratch_bytes(estimate(math.prod(rows)), n, k, operand.dtype)
    lasts = [(k, operand.dtype), (k, np.int32), (scratch, np.uint8)]
    return [((*rows, size), jnp.dtype(dtype)) for size, dtype in lasts]


def top_k(operand: jax.Array, *lengths: jax.Array, k: int, largest: bool) -> list[jax.Array]:
    call = jax.ffi.ffi_call(_TARGET, [jax.ShapeDtypeStruct(*x) for x in _results(operand, k)])
    return list(call(operand, *(x[..., None] for x in lengths), largest=largest)[:2])


def fastest(operand: jax.Array, *lengths: jax.Array, k: int, largest: bool) -> list[jax.Array]:
    """For much of one very long row, XLA's radix sort makes fewer passes than our merges do."""
    *rows, n = operand.shape
    if math.prod(rows) == 1 and not lengths and n > _SORTED_WHOLE and k > n // 3:
        return _top_k_xla.by_sorting(operand, k=k, largest=largest)
    return top_k(operand, *lengths, k=k, largest=largest)


def partitioned(
    operand: jax.Array, *lengths: jax.Array, devices: int, k: int, largest: bool
) -> list[jax.Array]:
    """For Auto axes. XLA divides the call by rows, so a row that it may have sharded is cut into
    parts that count as rows."""

    def select(operand: jax.Array, *lengths: jax.Array, k: int) -> list[jax.Array]:
        return _by_rows_p.bind(operand, *(x[..., None] for x in lengths), k=k, largest=largest)[:2]

    if any(map(jax.export.is_symbolic_dim, operand.shape)):  # Shardy's rules need fixed sizes.
        return top_k(operand, *lengths, k=k, largest=largest)
    n = operand.shape[-1]
    if k == 0 or n % devices or n // devices < max(_SHORTEST_PART, _ELEMENTS_PER_CANDIDATE * k):
        return select(operand, *lengths, k=k)
    best = _top_k_parts.candidates(select, operand, *lengths, parts=devices, k=k)
    return _top_k_parts.winners(select, *best, *lengths, n=n, k=k)


def _sharding_rule(operands: Any, results: Any) -> ir.Attribute:
    """Tells Shardy that the buffers share their rows, and must be whole in the last dimension."""
    shapes = [aval.shape for aval in (*operands, *results)]
    sizes = [*shapes[0][:-1], *(shape[-1] for shape in shapes)]
    # Shardy names its factors i to z, then z_1 and so on.
    names = [chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in range(len(sizes))]
    rows, lasts = names[: -len(shapes)], names[-len(shapes) :]
    buffers = [f"[{', '.join([*rows, last])}]" for last in lasts]
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({', '.join(buffers[: len(operands)])})"
        f"->({', '.join(buffers[len(operands) :])}) {{{factors}}}"
        f" need_replication={{{', '.join(lasts)}}}, custom>"
    )


def _lower_by_rows(ctx: mlir.LoweringRuleContext, *operands: Any, k: int, largest: bool) -> Any:
    batch_dimensions = str(ctx.avals_in[0].ndim - 1)  # pyright: ignore[reportAttributeAccessIssue]
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": batch_dimensions}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out),
    }
    lower = jax.ffi.ffi_lowering(_TARGET, extra_attributes=attributes)
    return lower(ctx, *operands, largest=largest)


# `jax.ffi.ffi_call` cannot carry those attributes.
_by_rows_p = Primitive("halfops_top_k_by_rows")
_by_rows_p.multiple_results = True
_by_rows_p.def_abstract_eval(
    lambda x, *_, k, largest: [
        x.update(shape=shape, dtype=dtype) for shape, dtype in _results(x, k)
    ]
)
mlir.register_lowering(_by_rows_p, _lower_by_rows)
jax.ffi.register_ffi_target_as_batch_partitionable(_TARGET)
