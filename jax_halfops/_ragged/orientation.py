"""Runs a product on its matrices as they are stored, where the program has transposed them."""

from collections.abc import Callable
from typing import Any

import jax

from jax_halfops._core import storage
from jax_halfops._ragged.layout import Kind, Spec


def _swapped(spec: Spec) -> Spec:
    """The same product, for the transposes of its matrices."""
    kinds = {Kind.PLAIN: Kind.TRANSPOSED, Kind.TRANSPOSED: Kind.PLAIN}
    is_pair = isinstance(spec.precision, tuple) and spec.kind == Kind.WEIGHT_GRADIENT
    precision = spec.precision[::-1] if is_pair else spec.precision
    return Spec(kinds.get(spec.kind, spec.kind), spec.dtype, precision)


def on_transposes(
    product: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array, *rest: Any, spec: Spec
) -> jax.Array:
    """XLA cancels our transpose against the program's."""
    if spec.kind == Kind.WEIGHT_GRADIENT:
        return storage.transposed(product(rhs, lhs, *rest, spec=_swapped(spec)))
    return product(lhs, storage.transposed(rhs), *rest, spec=_swapped(spec))
