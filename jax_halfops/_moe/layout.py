"""The arrays of an expert layer, and how its first projection is arranged.

With g experts, tokens of width d and a hidden width h, the columns of `w_in` are one of:

    no gate       | h |
    halves        | gate: h | up: h |
    interleaved   | gate, up, gate, up, ... |
    a pair        | gate: h |   and apart   | up: h |
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax

from jax_halfops._core.arguments import Implementation
from jax_halfops._core.dtypes import widened
from jax_halfops._moe.activations import Activation
from jax_halfops._quantized.matrices import Quantized
from jax_halfops._ragged.native import Kernel


class Arrangement(enum.IntEnum):
    """Numbered as in csrc/moe/gate.h."""

    NO_GATE = 0
    HALVES = 1
    INTERLEAVED = 2
    PAIR = 3

    @property
    def joined(self) -> int:
        """How many of the gate and the up projection one matrix holds."""
        return 2 if self in (Arrangement.HALVES, Arrangement.INTERLEAVED) else 1

    def gate_and_up(self, projections: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """From the products with each matrix of `w_in`. A layer with no gate has only one."""
        z = projections[0]
        if self == Arrangement.HALVES:
            return z[:, : z.shape[1] // 2], z[:, z.shape[1] // 2 :]
        if self == Arrangement.INTERLEAVED:
            pairs = z.reshape(z.shape[0], z.shape[1] // 2, 2)
            return pairs[..., 0], pairs[..., 1]
        return projections


class Projection(NamedTuple):
    matrices: Any  # [g, inputs, outputs], or transposed, as a `Quantized` always is.
    bias: jax.Array | None  # [g, outputs].


class Experts(NamedTuple):
    up: tuple[Projection, ...]  # Two for a pair, and else one.
    down: Projection

    @property
    def are_quantized(self) -> bool:
        """Whether any of the matrices are."""
        return any(isinstance(each.matrices, Quantized) for each in (*self.up, self.down))


class Operands(NamedTuple):
    """Those that have a gradient."""

    x: jax.Array
    weights: jax.Array | None
    experts: Experts

    def for_kernels(self) -> Self:
        """With plain matrices in the dtype of `x`, and biases in that of the sums."""

        def cast(each: Projection) -> Projection:
            if isinstance(each.matrices, Quantized):
                return each
            return each._replace(matrices=each.matrices.astype(self.x.dtype))

        return self.with_wide_biases()._changed(cast)

    def with_wide_biases(self) -> Self:
        """In the dtype of the sums. Devices that divide the tokens then add the parts of a bias's
        gradient before it is rounded."""

        def cast(each: Projection) -> Projection:
            bias = None if each.bias is None else each.bias.astype(widened(self.x.dtype))
            return each._replace(bias=bias)

        return self._changed(cast)

    def _changed(self, change: Callable[[Projection], Projection]) -> Self:
        up, down = self.experts
        return self._replace(experts=Experts(tuple(map(change, up)), change(down)))


class Routing(NamedTuple):
    places: jax.Array  # [tokens, k], as `dispatch` has them.
    tokens: jax.Array  # The token of each row.
    sizes: jax.Array  # The rows of each expert.


class Spec(NamedTuple):
    """The static part of a layer."""

    arrangement: Arrangement
    activation: Activation
    transpose: bool
    precision: str | None  # `jax.default_matmul_precision` at the call.
    implementation: Implementation
    has_kernels: bool = False  # Whether the fused steps take one device's dtype and widths.
    auto_axes: tuple[str, ...] = ()  # Those that divide the tokens, by their types.
    kernel: Kernel = Kernel.FASTEST  # Tests ask for one by name.
    is_down_opposite: bool = False  # Whether `w_out` is stored the other way than `transpose` says.

    def for_down(self) -> Self:
        """For the steps that read `w_out`."""
        transpose = self.transpose ^ self.is_down_opposite
        return self._replace(transpose=transpose, is_down_opposite=False)

    def transposed(self) -> Self:
        """For a product with the transposes of the matrices."""
        return self._replace(transpose=not self.transpose)
