"""Guesses how a product's matrices lie in memory, from the ops that were lowered before it.

XLA folds a transpose or a cast into its own products, but copies the array for a custom call. If we
transpose such matrices once more, XLA cancels the two.

JAX lowers an op once for each signature, so a rule sees no producer of its operands, but its
context lists the signatures so far. Matrices are therefore known by their shape, across loops and
functions too. The guess decides only speed, never a result. A rule with `cacheable=False` would see
the producers, but JAX then fails to export that primitive for several platforms.
"""

import contextlib
import itertools
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core.primitives import convert_element_type_p, mul_p, transpose_p

Shape = tuple[Any, ...]


class Storage(NamedTuple):
    is_transposed: bool = False  # Whether the last two axes are swapped in memory.
    needs_copy: bool = False  # For a custom call, even with those axes swapped back.


# For each program, the first guess about each shape. A backward pass adds transposes of its own.
_guesses: weakref.WeakKeyDictionary[Any, dict[Shape, Storage]] = weakref.WeakKeyDictionary()


def transposed(x: jax.Array) -> jax.Array:
    """Swaps the last two axes. The extra one tells `of` that this is not the program's doing."""
    return jnp.swapaxes(x[..., None], -3, -2).squeeze(-1)


def _earlier_ops(ctx: Any, size: Any) -> Iterator[tuple[Any, Shape, dict[str, Any]]]:
    """The primitive, shape and parameters of those whose first operand has this size."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # A later JAX may differ.
        for key in ctx.module_context.lowering_cache:
            if key.primitive in (transpose_p, convert_element_type_p, mul_p):
                shape = key.avals_in[0].shape
                if math.prod(shape) == size:
                    yield key.primitive, shape, dict(key.params)


def _axes_of_sides(source: Shape, permutation: Sequence[int], shape: Shape) -> list[list[int]]:
    """Which axes of `source` a transpose and a reshape merge into each side of `shape`, if they can
    make it. Axes of size 1 are left out."""
    axes, sides = [axis for axis in permutation if source[axis] != 1], []
    for size in shape:
        products = [1, *itertools.accumulate((source[axis] for axis in axes), operator.mul)]
        if size not in products:
            return []
        count = products.index(size)
        sides.append(axes[:count])
        axes = axes[count:]
    return sides


def _are_in_order(sides: Sequence[list[int]]) -> bool:
    axes = [axis for side in sides for axis in side]
    return axes == sorted(axes)


def _guess(ctx: Any, aval: Any) -> Storage:
    is_transposed = is_shuffled = is_cast = is_scaled = False
    for primitive, source, params in _earlier_ops(ctx, aval.size):
        if primitive is transpose_p and source[-1] != 1:
            sides = _axes_of_sides(source, params.get("permutation", ()), aval.shape)
            if not _are_in_order(sides):
                is_swap = _are_in_order([*sides[:-2], sides[-1], sides[-2]])
                is_transposed, is_shuffled = is_transposed or is_swap, is_shuffled or not is_swap
        is_cast |= primitive is convert_element_type_p and params.get("new_dtype") == aval.dtype
        is_scaled |= primitive is mul_p  # XLA makes scaled matrices for its own product too.
    return Storage(is_transposed, is_shuffled or (is_cast and not is_scaled))


def of(ctx: Any, aval: Any) -> Storage:
    """For matrices of this type, or their gradient, in the program that is being lowered."""
    guesses = _guesses.setdefault(ctx.module_context.shape_poly_state, {})
    if aval.shape not in guesses:
        guesses[aval.shape] = _guess(ctx, aval)
    return guesses[aval.shape]
