"""A ragged product as our custom call."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_halfops._core import dtypes, extension
from jax_halfops._core.arguments import NATIVE_DTYPES, estimate, may_be_empty
from jax_halfops._core.primitive import Site
from jax_halfops._ragged import cost, xla
from jax_halfops._ragged.layout import LONGEST_SIDE, Kind, Spec, bounds

TARGET = "jax_halfops_ragged_dot_v2"

ALIGNED_WIDTH = 8  # The fast kernels need a k and an n that are multiples of this.
_HAS_OFFSET, _HAS_BIAS = 1, 2  # As in csrc/ragged/ffi.cc.
COUNTER_BYTES = 256  # As in csrc/ragged/plan.h.
_MOST_SCRATCH_BYTES = 31 << 20
_SHORTEST_PART = 64  # Of any kernel; see csrc/ragged/plan.h.
_LARGEST_CUT_MATRIX = 1 << 20  # A larger weight gradient has enough tiles for any GPU.


class Kernel(enum.IntEnum):
    """As in csrc/ragged/variants.h. Tests and benchmarks ask for one by name."""

    FASTEST = 0
    DIRECT = 1
    PIPELINED = 2
    SM90 = 3


def takes(lhs: Any, rhs: Any, spec: Spec) -> bool:
    """Whether the kernels serve these types. A float32 cotangent brings mixed ones."""
    if any(x not in NATIVE_DTYPES for x in (lhs.dtype, rhs.dtype, spec.dtype)):
        return False
    if lhs.dtype == rhs.dtype != jnp.float32:
        return spec.dtype in (lhs.dtype, jnp.float32)
    return dtypes.allows_tf32(spec.precision)


def scratch_bytes(kind: Kind, m: Any, k: Any, n: Any) -> int:
    """The counter, and room for the parts of long sums if any device might cut them. The kernels
    make do with what they get, so exported programs may freeze this."""
    if any(map(jax.export.is_symbolic_dim, (m, k, n))):
        return _MOST_SCRATCH_BYTES
    is_gradient = kind == Kind.WEIGHT_GRADIENT
    part = 8 * k * n if is_gradient else 4 * m * n  # A weight gradient needs two slots for each.
    parts = min((m if is_gradient else k) // _SHORTEST_PART, _MOST_SCRATCH_BYTES // part)
    is_cut = parts > 1 and not (is_gradient and k * n > _LARGEST_CUT_MATRIX)
    return COUNTER_BYTES + is_cut * parts * part


def call(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: Spec,
    kernel: Kernel = Kernel.FASTEST,
) -> Any:
    result = jax.ShapeDtypeStruct(spec.result_shape(lhs, rhs, local_groups), spec.dtype)
    scratch = scratch_bytes(spec.kind, lhs.shape[0], lhs.shape[1], result.shape[-1])
    offset = [] if local_groups.shape == sizes.shape else [local_groups]
    return jax.ffi.ffi_call(TARGET, (result, jax.ShapeDtypeStruct((scratch,), np.uint8)))(
        *(lhs, rhs, sizes, *offset, *bias),
        kind=np.int32(spec.kind),
        operands=np.int32(_HAS_OFFSET * len(offset) | _HAS_BIAS * len(bias)),
        kernel=np.int32(kernel),
    )[0]


def _of_one_dtype(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: Spec,
) -> jax.Array:
    if not cost.pads(cost.Workload.of(lhs, rhs, local_groups.size, spec)):
        return call(lhs, rhs, sizes, local_groups, *bias, spec=spec)

    def pad(x: jax.Array, letters: str) -> jax.Array:
        pairs = zip(letters, map(estimate, x.shape), strict=True)
        return jnp.pad(x, [(0, -size % ALIGNED_WIDTH * (name in "kn")) for name, size in pairs])

    left, right, _ = spec.kind.letters
    bias = tuple(pad(x, "gn") for x in bias)
    result = call(pad(lhs, left), pad(rhs, right), sizes, local_groups, *bias, spec=spec)
    return lax.slice(result, [0] * result.ndim, spec.result_shape(lhs, rhs, local_groups))


def _as_two_bfloat16(x: jax.Array, axis: int) -> jax.Array:
    """Doubles an axis. Neighbours add up to a float32 element, and repeat any other."""
    if x.dtype != jnp.float32:
        return jnp.repeat(x, 2, axis=axis)
    bits = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0xFFFF0000)
    high = lax.bitcast_convert_type(bits, jnp.float32)  # Rounding could overflow.
    # Both get the sign of x and neither is zero, so an infinite factor makes no NaN.
    halves = [jnp.where(high == x, x / 2, half).astype(jnp.bfloat16) for half in (high, x - high)]
    # With one word for each pair, XLA reads `x` once. It cannot split words of symbolic shapes.
    if axis == x.ndim - 1 and not any(map(jax.export.is_symbolic_dim, x.shape)):
        first, second = (half.view(jnp.uint16).astype(jnp.uint32) for half in halves)
        return (first << 16 | second).view(jnp.bfloat16)
    doubled = (size * (1 + (i == axis)) for i, size in enumerate(x.shape))
    return jnp.stack(halves, axis + 1).reshape(*doubled)


def _splits_float32(lhs: Any, rhs: Any, spec: Spec) -> bool:
    """Beside bfloat16, a float32 cotangent goes as two bfloat16, which keep more bits than TF32."""
    return (
        {lhs.dtype.name, rhs.dtype.name} == {"bfloat16", "float32"}
        and spec.dtype != jnp.float16
        and (spec.kind == Kind.WEIGHT_GRADIENT or lhs.dtype == jnp.float32)
        and 2 * max(map(estimate, lhs.shape + rhs.shape)) <= LONGEST_SIDE
    )


def _with_split_float32(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, local_groups: jax.Array, *, spec: Spec
) -> jax.Array:
    """It doubles the float32 operand's columns if the matrices are small, and else its rows."""
    (m, k), is_gradient = lhs.shape, spec.kind == Kind.WEIGHT_GRADIENT

    def summing_pairs(axis: int, *operands: jax.Array) -> jax.Array:
        wide = spec._replace(dtype=jnp.dtype(jnp.float32))
        pairs = _of_one_dtype(*operands, local_groups, spec=wide)
        shape = *pairs.shape[:axis], pairs.shape[axis] // 2, 2, *pairs.shape[axis + 1 :]
        return pairs.reshape(shape).sum(axis + 1).astype(spec.dtype)

    half_width = rhs.shape[1] if lhs.dtype == jnp.float32 else k
    if is_gradient and 8 * estimate(local_groups.size * half_width) <= estimate(m):
        if lhs.dtype == jnp.float32:
            return summing_pairs(1, _as_two_bfloat16(lhs, 1), rhs, sizes)
        return summing_pairs(2, lhs, _as_two_bfloat16(rhs, 1), sizes)
    if not is_gradient and estimate(local_groups.size * k) <= estimate(m):
        rhs = _as_two_bfloat16(rhs, spec.kind.letters[1].index("k"))
        return _of_one_dtype(_as_two_bfloat16(lhs, 1), rhs, sizes, local_groups, spec=spec)
    lhs, sizes = _as_two_bfloat16(lhs, 0), 2 * jnp.diff(bounds(sizes, m))
    if is_gradient:
        return _of_one_dtype(lhs, _as_two_bfloat16(rhs, 0), sizes, local_groups, spec=spec)
    return summing_pairs(0, lhs, rhs, sizes)


def estimate_us(lhs: Any, rhs: Any, groups: Any, spec: Spec) -> float:
    """Of the kernels, with the copies that give the operands one dtype."""
    w = cost.Workload.of(lhs, rhs, groups, spec)
    if lhs.dtype == rhs.dtype:
        return cost.kernel_us(w)
    rows, matrices, wide = w.bytes
    if _splits_float32(lhs, rhs, spec):
        copies = w.passes_us(
            3, 3 * rows + (3 * wide if w.is_gradient else min(4 * matrices, 6 * wide))
        )
        return copies + cost.kernel_us(w._replace(m=2 * w.m, itemsizes=(2, 2, 2)))
    halves = sum(estimate(x.size) for x in (lhs, rhs) if x.dtype != jnp.float32)
    return w.passes_us(1, 6 * halves) + cost.kernel_us(w._replace(itemsizes=(4, 4, 4)))


def may_leave_to_xla(lhs: Any, rhs: Any, groups: Any, spec: Spec) -> bool:
    """Not if XLA would copy the matrices to cut its sums, or keep fewer bits than the kernels."""
    w = cost.Workload.of(lhs, rhs, groups, spec)
    needs_copies = not w.is_gradient and w.k > cost.LONGEST_RUN and w.groups > 1
    return not (w.is_symbolic or needs_copies or _splits_float32(lhs, rhs, spec))


def _xla_is_faster(lhs: Any, rhs: Any, groups: Any, spec: Spec) -> bool:
    """The estimates are rough, so the kernels get the benefit of the doubt."""
    if not may_leave_to_xla(lhs, rhs, groups, spec):
        return False
    w = cost.Workload.of(lhs, rhs, groups, spec)
    return 1.25 * min(cost.xla_methods_us(w).values()) < estimate_us(lhs, rhs, groups, spec)


def product(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: Spec,
    site: Site,
) -> jax.Array:
    has_kernel = TARGET in extension.TARGETS
    if not (has_kernel or site.allows_xla):
        raise RuntimeError(
            "ragged_dot: implementation='native' needs an NVIDIA GPU; use implementation=None"
        )
    if (
        not (has_kernel and takes(lhs, rhs, spec))
        or may_be_empty(lhs.shape, rhs.shape, local_groups.shape)
        or (site.allows_xla and _xla_is_faster(lhs, rhs, local_groups.size, spec))
    ):
        return xla.product(lhs, rhs, sizes, local_groups, *bias, spec=spec, site=site)
    if _splits_float32(lhs, rhs, spec):
        return _with_split_float32(lhs, rhs, sizes, local_groups, spec=spec)
    if lhs.dtype != rhs.dtype:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    return _of_one_dtype(lhs, rhs, sizes, local_groups, *bias, spec=spec)
