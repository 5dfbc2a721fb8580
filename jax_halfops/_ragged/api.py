"""ragged_dot: checks its arguments, and brings them to the operands that the primitive takes."""

import functools
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_halfops._core import arguments, dtypes
from jax_halfops._core.arguments import Implementation
from jax_halfops._quantized import matrices
from jax_halfops._quantized.matrices import Matrices, Quantized, describe
from jax_halfops._quantized.primitive import product
from jax_halfops._ragged import native, one_byte
from jax_halfops._ragged.layout import LONGEST_SIDE, Kind, Spec

_OP = "ragged_dot"


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    transpose_rhs: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """Multiplies each group of rows by its own matrix, like `jax.lax.ragged_dot`.

    Sums are float32, rounded once. A NaN in one group reaches no other.

    Args:
      lhs: `[m, k]`.
      rhs: `[g, k, n]`, or `Quantized` matrices with `transpose_rhs`. Beside a half `lhs`, int8 and
        float8_e4m3fn are read as they are, unless they are misaligned or a cast is faster.
      group_sizes: integers, which may be traced. The first `group_sizes[0]` rows meet `rhs[0]`, and
        so on. A negative size counts as 0, and groups stop at row m.
      precision: as in `jax.lax`. Half operands lose nothing at any. By default a GPU may round
        float32 ones to TF32.
      preferred_element_type: the result's dtype; by default that of the operands, or of `lhs`
        if `rhs` is quantized.
      group_offset: an integer, which may be traced. `group_sizes` then lists all groups, and `rhs`
        holds the g from this one on. It lies in `[0, len(group_sizes) - g]`: a JAX array is
        clamped to that range, and any other value outside it is an error.
      bias: `[g, n]`, added to each group's rows before they are rounded. Its gradient is summed in
        float32.
      transpose_rhs: whether `rhs` is `[g, n, k]`.
      implementation: "native" for our kernels, "xla" for plain XLA, or None for the better.

    Returns:
      `[m, n]`. Rows that meet no matrix are zero.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> ho.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, 2])).tolist()
    [[2.0], [3.0], [3.0], [0.0]]
    """
    transpose_rhs = arguments.flag(_OP, "transpose_rhs", transpose_rhs)
    rhs = matrices.operand(_OP, "rhs", rhs, "transpose_rhs", transpose_rhs)
    sizes = arguments.integers(_OP, "group_sizes", group_sizes)
    return _ragged_dot(
        arguments.array(_OP, "lhs", lhs),
        rhs,
        sizes,
        None if group_offset is None else _offset(group_offset, sizes, rhs),
        None if bias is None else arguments.array(_OP, "bias", bias),
        _precision(precision),
        dtypes.optional_dtype(_OP, "preferred_element_type", preferred_element_type),
        transpose_rhs,
        arguments.implementation(_OP, implementation),
    )


def _offset(value: Any, sizes: jax.Array, rhs: Matrices) -> jax.Array:
    """Refuses a value on the host that clamping would change. `_check` refuses the bad shapes."""
    offset = arguments.integers(_OP, "group_offset", value)
    if isinstance(value, jax.Array) or (offset.size, sizes.ndim, rhs.ndim) != (1, 1, 3):
        return offset
    if jax.export.is_symbolic_dim(value):
        return offset
    first, last = np.ravel(value).tolist()[0], sizes.size - rhs.shape[0]
    most = first if jax.export.is_symbolic_dim(last) else last
    if not 0 <= first <= most and arguments.estimate(last) >= 0:
        raise ValueError(
            f"{_OP}: group_offset={first} puts the {rhs.shape[0]} matrices of {describe(rhs)} "
            f"outside the {sizes.size} groups that group_sizes lists; use 0 to {last}"
        )
    return offset


def _precision(value: Any) -> Any:
    if value is None:
        return jax.config.jax_default_matmul_precision  # pyright: ignore[reportAttributeAccessIssue]
    value = tuple(value) if isinstance(value, list) else value
    vector = jax.ShapeDtypeStruct((1,), np.float32)
    try:
        jax.eval_shape(functools.partial(lax.dot, precision=value), vector, vector)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_OP}: {error}") from None
    return value


def _check(lhs: jax.Array, rhs: Matrices, sizes: jax.Array, offset: Any, kind: Kind) -> None:
    got = f"{describe(lhs)} by {describe(rhs)}"
    if (lhs.ndim, rhs.ndim, sizes.ndim) != (2, 3, 1):
        raise ValueError(
            f"{_OP}: takes lhs [m,k], rhs [{','.join(kind.letters[1])}] and group_sizes [g], got "
            f"{got} in groups of {describe(sizes)}; reshape them, or use jax.vmap for a batch"
        )
    if lhs.shape[1] != (k := rhs.shape[kind.letters[1].index("k")]):
        raise ValueError(
            f"{_OP}: {got} sums {lhs.shape[1]} terms of lhs with {k} of rhs; rhs is [g,k,n], or "
            "[g,n,k] with transpose_rhs=True"
        )
    counts = f"{_OP}: group_sizes lists {sizes.size} groups, but {describe(rhs)} has {rhs.shape[0]}"
    if offset is None and sizes.size != rhs.shape[0]:
        raise ValueError(f"{counts}; give a size for each, or group_offset if rhs holds only some")
    if offset is not None and jax.core.min_dim(sizes.size - rhs.shape[0], 0) != 0:
        raise ValueError(
            f"{counts}; with group_offset, list the sizes of all groups, and constrain a symbolic "
            "number of them to be no less"
        )
    if offset is not None and offset.shape not in [(), (1,)]:
        raise ValueError(f"{_OP}: group_offset must be one integer, got {describe(offset)}")
    if max(map(arguments.estimate, (*lhs.shape, *rhs.shape, sizes.size))) > LONGEST_SIDE:
        raise ValueError(f"{_OP}: {got} has a side over 2^30; split the operands")


def _widened_bias(bias: jax.Array, rhs: Matrices, spec: Spec) -> jax.Array:
    arguments.check_numeric(_OP, bias)
    shape = rhs.shape[0], rhs.shape[spec.kind.letters[1].index("n")]
    if bias.shape != shape:
        raise ValueError(
            f"{_OP}: bias is {describe(bias)}, but {describe(rhs)} needs [{shape[0]},{shape[1]}], "
            "a row for each matrix; use jnp.broadcast_to for one that the groups share"
        )
    if not dtypes.holds(spec.dtype, bias.dtype):
        raise TypeError(
            f"{_OP}: a result of {spec.dtype} cannot hold a bias of {describe(bias)}; cast the "
            "bias, or set preferred_element_type"
        )
    return bias.astype(dtypes.widened(spec.dtype))


def _promoted(
    lhs: jax.Array, rhs: Matrices, kind: Kind, preferred: Any, implementation: Implementation
) -> tuple[jax.Array, Matrices]:
    """Operands of one dtype, or float rows with matrices that the product unpacks. Half rows stay
    as they are beside float32 too, so that the product itself rounds their gradient."""
    gives_floats = preferred is None or jnp.issubdtype(preferred, jnp.floating)
    has_floats = jnp.issubdtype(lhs.dtype, jnp.floating) and lhs.dtype.itemsize > 1
    if isinstance(rhs, Quantized):
        if not (has_floats and gives_floats):
            raise TypeError(
                f"{_OP}: {describe(rhs)} takes and gives real floats of 16 bits or more, got "
                f"{describe(lhs)} with preferred_element_type={preferred}; use bfloat16"
            )
        return lhs, rhs
    has_halves = has_floats and gives_floats and lhs.dtype.itemsize == 2
    if has_halves and rhs.dtype in one_byte.DTYPES:
        return lhs, one_byte.operand(lhs, rhs, kind, implementation)
    common = dtypes.operand_dtype(_OP, lhs, rhs, preferred)
    is_kept = has_halves and common == jnp.float32
    return lhs if is_kept else lhs.astype(common), rhs.astype(common)


def _implementation(wider: jax.Array, is_quantized: bool, spec: Spec, wish: Implementation) -> Any:
    if native.takes(wider, wider, spec) and not (is_quantized and wider.dtype == jnp.float32):
        return wish
    if wish == "native":
        wide = "" if is_quantized else ", or takes float32 at a precision that allows TF32"
        raise TypeError(
            f"{_OP}: implementation='native' takes a half type and gives that or float32{wide}, "
            f"not {wider.dtype} to {spec.dtype} at precision={spec.precision}; cast them, or use "
            "implementation=None"
        )
    return "xla"


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8), inline=True)
def _ragged_dot(
    lhs: jax.Array,
    rhs: Matrices,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    precision: Any,
    preferred: np.dtype | None,
    transpose_rhs: bool,
    implementation: Implementation,
) -> jax.Array:
    kind = Kind.TRANSPOSED if transpose_rhs else Kind.PLAIN
    _check(lhs, rhs, sizes, offset, kind)
    lhs, rhs = _promoted(lhs, rhs, kind, preferred, implementation)
    wider = lhs if isinstance(rhs, Quantized) else rhs
    spec = Spec(kind, dtypes.result_dtype(_OP, wider.dtype, preferred), precision)
    implementation = _implementation(wider, isinstance(rhs, Quantized), spec, implementation)
    local_groups = lax.iota(jnp.int32, rhs.shape[0])
    if offset is not None:
        last = jnp.asarray(sizes.size - local_groups.size, jnp.int32)
        local_groups += jnp.clip(arguments.as_int32(offset).reshape(()), 0, last)
    sizes = arguments.as_int32(sizes)
    biases = [] if bias is None else [_widened_bias(bias, rhs, spec)]
    return product(lhs, rhs, sizes, local_groups, *biases, spec=spec, implementation=implementation)
