"""How a side of a matrix is cut into blocks, each of which has one scale.

704 inputs   | 128 | 128 | 128 | 128 | 128 | 64 |     Blocking(size=128, last=64)
any number   | all                              |     WHOLE
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


class Block(NamedTuple):
    """The weights that share a scale."""

    outputs: int
    inputs: int


class Blocking(NamedTuple):
    """It leaves out the number of blocks, so it stays true of a part that has only whole ones."""

    size: int | None  # A power of two, or None for the whole side.
    last: int | None

    @classmethod
    def of(cls, length: int, size: int) -> Self:
        return cls(size, (length - 1) % size + 1)

    def count(self, length: int) -> int:
        return 1 if self.size is None else -(-length // self.size)

    def fits(self, length: int, count: int) -> bool:
        is_same = self.size is None or self == self.of(length, self.size)
        return is_same and count == self.count(length)

    def divides(self, length: int, parts: int) -> bool:
        """Whether each of so many equal parts of the side has this blocking too."""
        return parts == 1 or length % (parts * (self.size or 1)) == 0


WHOLE = Blocking(None, None)


def candidates(length: int) -> dict[int, Blocking]:
    """Every blocking of a side, by its number of blocks."""
    each = [Blocking.of(length, 1 << i) for i in range(max(length - 1, 1).bit_length())]
    return {x.count(length): x for x in [*each, WHOLE]}


def spread(x: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """From an element for each block to one for each weight of matrices of this shape."""
    *stack, rows, columns = x.shape
    tiles = jnp.broadcast_to(
        x[..., :, None, :, None], (*stack, rows, block.outputs, columns, block.inputs)
    )
    whole = tiles.reshape(*stack, rows * block.outputs, columns * block.inputs)
    return whole[..., : shape[-2], : shape[-1]]


def reduce(function: Callable[..., jax.Array], x: jax.Array, block: Block) -> jax.Array:
    """The other way, by a reduction that zeros do not change."""
    *stack, outputs, inputs = x.shape
    rows, columns = -(-outputs // block.outputs), -(-inputs // block.inputs)
    padding = [(0, rows * block.outputs - outputs), (0, columns * block.inputs - inputs)]
    padded = jnp.pad(x, [(0, 0)] * len(stack) + padding)
    return function(padded.reshape(*stack, rows, block.outputs, columns, block.inputs), (-3, -1))
