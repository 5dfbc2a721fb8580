"""Runs a layer on its matrices as they are stored, where the program has transposed them."""

from typing import Any, NamedTuple

from jax_halfops._core import storage
from jax_halfops._moe.layout import Operands, Projection, Spec
from jax_halfops._quantized.matrices import Quantized


def swapped(projection: Projection, is_swapped: bool = True) -> Projection:
    matrices = projection.matrices
    return projection._replace(matrices=storage.transposed(matrices) if is_swapped else matrices)


class Swaps(NamedTuple):
    """Which matrices to transpose once more, so that XLA cancels the two."""

    up: bool = False
    down: bool = False

    def spec(self, spec: Spec) -> Spec:
        is_down_opposite = spec.is_down_opposite ^ self.up ^ self.down
        return spec._replace(transpose=spec.transpose ^ self.up, is_down_opposite=is_down_opposite)

    def apply(self, given: Operands) -> Operands:
        """To a layer's operands, or to their gradients."""
        up, down = given.experts
        up, down = tuple(swapped(each, self.up) for each in up), swapped(down, self.down)
        return given._replace(experts=given.experts._replace(up=up, down=down))


def is_transposed(ctx: Any, types: Projection) -> bool:
    """Quantized matrices stay as they are."""
    matrices = types.matrices
    return not isinstance(matrices, Quantized) and storage.of(ctx, matrices).is_transposed


def find(ctx: Any, types: Operands) -> Swaps:
    """For the layer that is being lowered."""
    up, down = types.experts
    return Swaps(all(is_transposed(ctx, each) for each in up), is_transposed(ctx, down))
