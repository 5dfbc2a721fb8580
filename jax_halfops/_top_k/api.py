"""top_k: checks its arguments, and moves the axis last for the primitive."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_halfops._core import arguments, sharding
from jax_halfops._core.arguments import Implementation
from jax_halfops._top_k import native
from jax_halfops._top_k.primitive import top_k_p

_OP = "top_k"
_INT32_MAX = 2**31 - 1


def top_k(
    operand: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    is_stable: bool = True,
    largest: bool = True,
    sorted: bool = True,
    lengths: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The `k` best elements along an axis, best first; a replacement for `jax.lax.top_k`.

    The order is IEEE's total order: +NaN, +inf, ..., +0, -0, ..., -inf, -NaN. Ties go to the lower
    index.

    Args:
      operand: a real array with `n` elements along `axis`.
      k: how many to keep, from 0 to `n`; known at trace time.
      axis: the axis to select along.
      is_stable: False permits any order among ties.
      largest: False selects the smallest elements, smallest first.
      sorted: False gives the same elements in any order, which equal inputs repeat.
      lengths: integers that broadcast to the operand's shape without `axis`, clamped to `[0, n]`.
        Each row's elements from its length on are hidden. Slots left over hold the dtype's worst
        value and index `n`, and carry no gradient.
      implementation: None for our kernels on a GPU and XLA elsewhere, or "native" or "xla".

    Returns:
      The values and their int32 indices, shaped like the operand with `k` along `axis`.

    >>> values, indices = ho.top_k(jnp.array([1.0, 7.0, 3.0, 7.0], jnp.bfloat16), 3)
    >>> values.tolist(), indices.tolist()
    ([7.0, 7.0, 3.0], [1, 3, 2])
    """
    operand = arguments.array(_OP, "operand", operand)
    k = arguments.integer(_OP, "k", k)
    axis = arguments.integer(_OP, "axis", axis)
    arguments.flag(_OP, "is_stable", is_stable)  # Stability is free, so we always give it.
    largest = arguments.flag(_OP, "largest", largest)
    unserved = [] if native.takes(operand.dtype) else [operand.dtype]
    implementation = arguments.implementation(_OP, implementation, *unserved)
    options = k, axis, largest, arguments.flag(_OP, "sorted", sorted), implementation
    narrowed = arguments.narrowed_on_host(lengths)
    if isinstance(narrowed, np.integer):  # Left on the host, it goes straight to every device.
        with arguments.sending_scalars():
            return _top_k(operand, narrowed, *options)
    lengths = None if narrowed is None else arguments.array(_OP, "lengths", narrowed)
    return _top_k(operand, lengths, *options)


def _check(operand: jax.Array, k: int, axis: int) -> None:
    described = arguments.describe(operand)
    if not any(jnp.issubdtype(operand.dtype, each) for each in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{_OP}: {described} has no order; select on a real array, such as its abs")
    if operand.ndim == 0:
        raise ValueError(f"{_OP}: the scalar {described} has no axis to select along; reshape it")
    if not -operand.ndim <= axis < operand.ndim:
        raise ValueError(
            f"{_OP}: axis={axis} is out of range for {described}; "
            f"use {-operand.ndim} to {operand.ndim - 1}"
        )
    n = operand.shape[axis]
    if jax.export.is_symbolic_dim(n):
        raise ValueError(
            f"{_OP}: axis {axis} of {described} is symbolic; give it a fixed size, "
            "and hide what a row does not use with `lengths`"
        )
    if n > _INT32_MAX:
        raise ValueError(
            f"{_OP}: axis {axis} of {described} is too long for int32 indices; "
            f"split it into rows of at most {_INT32_MAX}"
        )
    if k < 0:
        raise ValueError(f"{_OP}: k={k} is negative; for the smallest elements use largest=False")
    if k > n:
        raise ValueError(
            f"{_OP}: k={k} exceeds the {n} elements along axis {axis} of {described}; use k <= {n}"
        )


def _row_lengths(lengths: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    """One int32 for each row."""
    described = arguments.describe(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        cure = (
            "for a mask, pass its sum along `axis`" if lengths.dtype == bool else "cast it to int32"
        )
        raise TypeError(f"{_OP}: lengths must be integers, got {described}; {cure}")
    pairs = zip(reversed(lengths.shape), reversed(rows), strict=False)
    if lengths.ndim > len(rows) or any(size not in (1, row) for size, row in pairs):
        raise ValueError(
            f"{_OP}: lengths {described} does not broadcast to {rows}, "
            "the operand's shape without `axis`; give one length for each row"
        )
    return jnp.broadcast_to(arguments.as_int32(lengths), rows)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6), inline=True)
def _top_k(
    operand: jax.Array,
    lengths: jax.Array | None,
    k: int,
    axis: int,
    largest: bool,
    is_sorted: bool,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    _check(operand, k, axis)
    operands = [jnp.moveaxis(operand, axis, -1)]
    if lengths is not None:
        operands.append(_row_lengths(lengths, operands[0].shape[:-1]))
    params = {"k": k, "largest": largest, "is_sorted": is_sorted, "implementation": implementation}
    values, indices = top_k_p.bind(*sharding.vary_alike(*operands), **params)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
