"""Which path a product takes on a GPU."""

from typing import Any, Literal, NamedTuple, Self

import jax

from jax_halfops import _native
from jax_halfops._dot_layout import Spec

SMALL_TARGET = "jax_halfops_small_dot_v1"

Path = Literal["small", "staggered_n", "staggered_k", "padded", "blas", "xla"]

# BLAS's fast kernels need rows that are multiples of this many bytes.
ALIGNMENT = 16
STAGGER_PERIOD = 16
_SHARED_BYTES = 99 << 10  # The least that a block may have on any supported NVIDIA GPU.
_SYMBOLIC_SIZE = 1 << 16  # What a size counts as in a program that is exported for any.


class Problem(NamedTuple):
    """What the choice of path depends on."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    ragged: int  # The bytes of those of a, b and the result whose rows are misaligned.
    can_stagger: bool = False

    @classmethod
    def of(cls, a: Any, b: Any, *c: Any, spec: Spec) -> Self:
        """From operands of rank 3."""
        ragged = 0
        result = jax.ShapeDtypeStruct(spec.result_shape(a, b), spec.dtype)
        for x in (a, b, result):
            count, rows, columns = map(_estimate, x.shape)
            if columns * x.dtype.itemsize % ALIGNMENT:
                ragged += count * rows * columns * x.dtype.itemsize
        m, n, k = spec.sizes(a, b)
        can_stagger = (result.shape[0], m % STAGGER_PERIOD) == (1, 0) and not (
            c or spec.transpose_a or any(map(jax.export.is_symbolic_dim, (n, k)))
        )
        sizes = map(_estimate, (result.shape[0], m, n, k))
        return cls(*sizes, itemsize=a.dtype.itemsize, ragged=ragged, can_stagger=can_stagger)

    def is_aligned(self, width: int) -> bool:
        return width * self.itemsize % ALIGNMENT == 0

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def fits_shared_memory(self) -> bool:
        """Bounds a matrix of b with 16 rows of a and of the result, as small_plan.cc pads them."""
        return 2 * (self.k + 24) * (self.n + 48) + 64 * self.n + 256 <= _SHARED_BYTES


def _estimate(size: Any) -> int:
    return _SYMBOLIC_SIZE if jax.export.is_symbolic_dim(size) else size


def choose_path(p: Problem, *, allow_xla: bool) -> Path:
    if SMALL_TARGET not in _native.TARGETS:
        return "blas"
    if p.itemsize == 2 and p.fits_shared_memory and (p.ragged or p.n * p.k <= 64 * 64):
        return "small"
    # Staggering saves a copy of the result, but takes five launches and shortens m.
    if p.ragged and p.can_stagger and p.m >= 128 * STAGGER_PERIOD:
        if p.is_aligned(p.k) and p.n >= 8 * STAGGER_PERIOD**2 and p.m * p.n > 5e7:
            return "staggered_n"
        if p.is_aligned(p.n) and p.k >= max(8 * STAGGER_PERIOD**2, 8 * p.n) and p.m * p.k > 5e7:
            return "staggered_k"
    # Misaligned kernels lose about a microsecond in 3e8 flops. A copy takes one for 1.5 MB, and
    # starting the copies takes six.
    if p.ragged and p.flops / 3e8 > p.ragged / 1.5e6 + 6:
        return "padded"
    return "blas"
