"""The steps of `steps` as our custom calls. csrc/moe/ffi.cc describes their operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_halfops._experts import native as experts
from jax_halfops._moe.layout import Experts, Operands, Projection, Routing, Spec
from jax_halfops._quantized import native as quantized
from jax_halfops._quantized.matrices import Matrices, Quantized
from jax_halfops._ragged import native as ragged
from jax_halfops._ragged.layout import Kind
from jax_halfops._ragged.layout import Spec as RaggedSpec

_PART_COLUMNS = 128  # As in csrc/moe/gate.h.
_STRIP_COLUMNS = 256  # As in csrc/moe/sum_rows.cu.
_SUMMING_BLOCKS = 4096  # Enough to fill any GPU several times.
_MOST_UNSORTED_ROWS = 1024  # As in csrc/moe/variants.h.
_MOST_STREAMED_ROWS = 16  # For each expert. With more, the tiled kernels are faster.
_CALLS = (
    "product",
    "activate",
    "activate_backward",
    "sum_of_products",
    "weight_gradient",
    "bias_gradient",
    "few_tokens",
)
TARGETS = tuple(f"jax_halfops_moe_{name}_v1" for name in _CALLS)


def _call(
    name: str,
    spec: Spec,
    operands: Sequence[jax.Array | None],
    results: Sequence[tuple[Any, Any]],
    scratch: int,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> list[jax.Array]:
    types = [jax.ShapeDtypeStruct(*x) for x in [((scratch,), np.uint8), *results]]
    call = jax.ffi.ffi_call(TARGETS[_CALLS.index(name)], types, input_output_aliases=aliases)
    return list(
        call(*map(quantized.or_empty, operands), kernel=np.int32(spec.kernel), **attributes)[1:]
    )


def _rows(spec: Spec, routing: Routing, x: jax.Array, w: Matrices) -> tuple[tuple[Any, Any], int]:
    """The type of a product's result, and its scratch."""
    m, n = routing.tokens.size, w.shape[1 if spec.transpose else 2]
    if isinstance(w, Quantized):
        return ((m, n), x.dtype), ragged.COUNTER_BYTES
    return ((m, n), x.dtype), ragged.scratch_bytes(Kind.PLAIN, m, x.shape[1], n)


def _operands(*projections: Projection) -> list[jax.Array | None]:
    return [x for each in projections for x in (*quantized.operands(each.matrices), each.bias)]


def takes(x: jax.Array, experts: Experts) -> bool:
    """Whether the fused steps serve these dtypes and widths."""
    shape = experts.down.matrices.shape
    if x.dtype.itemsize != 2 or any(jax.export.is_symbolic_dim(n) or n == 0 for n in shape):
        return False
    ups = [each.matrices for each in experts.up]
    kinds = {(jax.tree.structure(w), *(y.dtype for y in jax.tree.leaves(w))) for w in ups}
    coded = [w for w in (*ups, experts.down.matrices) if isinstance(w, Quantized)]
    return (
        all(size % ragged.ALIGNED_WIDTH == 0 for size in shape[1:])
        and all(map(quantized.takes, coded))
        and (len(kinds) == 1 or not any(isinstance(w, Quantized) for w in ups))
    )


def are_few(spec: Spec, choices: jax.Array, experts: Experts) -> bool:
    """Whether `few_tokens` is the fastest way through the layer."""
    if not spec.has_kernels or jax.export.is_symbolic_dim(choices.size):
        return False
    most = min(_MOST_UNSORTED_ROWS, _MOST_STREAMED_ROWS * experts.down.matrices.shape[0])
    return choices.size <= most and spec.kernel != ragged.Kernel.SM90


def _gate(spec: Spec) -> dict[str, Any]:
    numbers = {"arrangement": spec.arrangement, "activation": spec.activation.number}
    return {name: np.int32(x) for name, x in numbers.items()}


def route(spec: Spec, choices: jax.Array, *, count: int) -> Routing:
    places, tokens, sizes, _ = experts.sort(choices.reshape(1, -1), count, choices.shape[1])
    return Routing(places.reshape(choices.shape), tokens[0], sizes[0])


def project(spec: Spec, routing: Routing, x: jax.Array, projection: Projection) -> jax.Array:
    rows, scratch = _rows(spec, routing, x, projection.matrices)
    return _call(
        *("product", spec, [routing.sizes, routing.tokens, x, *_operands(projection)]),
        *([rows], scratch),
        transposed=spec.transpose,
        coding=quantized.coding(projection.matrices),
    )[0]


def multiply_quantized(
    spec: Spec, routing: Routing, rows: jax.Array, projection: Projection, dtype: Any = None
) -> jax.Array:
    kind = Kind.TRANSPOSED if spec.transpose else Kind.PLAIN
    operands = rows, projection.matrices, routing.sizes, routing.sizes, projection.bias
    return quantized.call(*operands, spec=RaggedSpec(kind, dtype or rows.dtype), kernel=spec.kernel)


def few_tokens(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    x, weights, (up, down) = given.for_kernels()
    own = [*given.experts.up, given.experts.down]
    if all(each.bias is None or each.bias.dtype == x.dtype for each in own):  # They need no cast.
        *up, down = (a._replace(bias=b.bias) for a, b in zip((*up, down), own, strict=True))
    m, (count, *_), d = choices.size, down.matrices.shape, x.shape[1]
    hidden = down.matrices.shape[2 if spec.transpose else 1]
    return _call(
        *("few_tokens", spec, [choices, weights, x, *_operands(*up, down)]),
        [((m, hidden), x.dtype), ((m, d), x.dtype), ((m,), np.float32), (x.shape, x.dtype)],
        ragged.COUNTER_BYTES,
        transposed=spec.transpose,
        groups=np.int32(count),
        up_coding=quantized.coding(up[0].matrices),
        down_coding=quantized.coding(down.matrices),
        **_gate(spec),
    )[-1]


def activate(
    spec: Spec, routing: Routing, x: jax.Array, up: Sequence[Projection], *, keeps_z: bool
) -> tuple[list[jax.Array], jax.Array]:
    rows, scratch = _rows(spec, routing, x, up[0].matrices)
    (m, n), dtype = rows
    *z, activated = _call(
        *("activate", spec, [routing.sizes, routing.tokens, x, *_operands(*up)]),
        [*[rows] * len(up), ((m, n // spec.arrangement.joined), dtype)],
        scratch,
        transposed=spec.transpose,
        coding=quantized.coding(up[0].matrices),
        keeps_z=keeps_z,
        **_gate(spec),
    )
    return z if keeps_z else [], activated


def activate_backward(
    spec: Spec,
    routing: Routing,
    dy: jax.Array,
    w_out: Matrices,
    shares: jax.Array | None,
    z: Sequence[jax.Array],
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    rows, scratch = _rows(spec.transposed(), routing, dy, w_out)
    (m, hidden), _ = rows
    operands = (
        routing.sizes,
        routing.tokens,
        dy,
        *_operands(Projection(w_out, None)),
        None if shares is None else shares[:, 0],
    )
    weighted, parts, *dz = _call(
        *("activate_backward", spec, [*operands, *z]),
        [rows, ((m, -(-hidden // _PART_COLUMNS)), np.float32), *((x.shape, x.dtype) for x in z)],
        scratch,
        aliases={len(operands) + i: 3 + i for i in range(len(z))},
        transposed=not spec.transpose,
        coding=quantized.coding(w_out),
        **_gate(spec),
    )
    return dz, weighted, parts.sum(1, keepdims=True)


def sum_of_products(
    spec: Spec, routing: Routing, rows: Sequence[jax.Array], matrices: Sequence[Any]
) -> jax.Array:
    if isinstance(matrices[0], Quantized):
        first, second = (
            multiply_quantized(spec, routing, x, Projection(w, None), jnp.float32)
            for x, w in zip(rows, matrices, strict=True)
        )
        return (first + second).astype(rows[0].dtype)
    result, _ = _rows(spec, routing, rows[0], matrices[0])
    operands = routing.sizes, rows[0], matrices[0], rows[1], matrices[1]
    scratch = ragged.COUNTER_BYTES
    return _call("sum_of_products", spec, operands, [result], scratch, transposed=spec.transpose)[0]


def weight_gradient(
    spec: Spec, routing: Routing, lhs: jax.Array, rhs: jax.Array, *, gathers_rhs: bool, dtype: Any
) -> jax.Array:
    k, n = lhs.shape[1], rhs.shape[1]
    return _call(
        *("weight_gradient", spec, [routing.sizes, routing.tokens, lhs, rhs]),
        [((routing.sizes.size, k, n), dtype)],
        ragged.scratch_bytes(Kind.WEIGHT_GRADIENT, routing.tokens.size, k, n),
        gathers_cotangent=gathers_rhs,
    )[0]


def bias_gradient(
    spec: Spec, routing: Routing, x: jax.Array, shares: jax.Array | None, *, gathers: bool
) -> jax.Array:
    count, width = routing.sizes.size, x.shape[1]
    # With at least 4 parts, an expert that has most of the rows still gets a few blocks.
    parts = np.clip(_SUMMING_BLOCKS // (count * -(-width // _STRIP_COLUMNS)), 4, 256).item()
    operands = routing.sizes, routing.tokens, None if shares is None else shares[:, 0], x
    sums = (count, parts, width), np.float32
    (each,) = _call("bias_gradient", spec, operands, [sums], ragged.COUNTER_BYTES, gathers=gathers)
    return each.sum(1)
