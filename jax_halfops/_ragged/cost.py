"""Estimates what each way to run a ragged product takes, in microseconds on an H100.

They only have to rank the ways. `python -m benchmarks.ragged_sweep` shows how well they do.
"""

import math
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp

from jax_halfops._core import dtypes
from jax_halfops._core.arguments import estimate
from jax_halfops._ragged.layout import Kind, Spec

Method = Literal["masked", "all_groups", "tiled"]  # The functions of the XLA form.

LONGEST_RUN = 6144  # That a tensor core may sum in one accumulator; see csrc/ragged/long_sum.h.

_TERMS_PER_US = 150  # Of one sum, in a product that is too small to hide their latency.
_BYTES_PER_US = 2.6e6
_LAUNCH_US = 2.0
_CPU_LAUNCH_US = 0.02  # On the scale of a GPU that is a hundred times faster.
_SYNCHRONISATION_LAUNCHES = 10  # XLA reads the predicate of a `cond` back to the host.
_SORTING_LAUNCHES = 7  # To make one product of a batch.
_SMALL_COPY_BYTES = 32 << 20


def xla_flop_per_us(dtype: Any, precision: Any) -> float:
    if dtype.itemsize == 1 or dtype in (jnp.float16, jnp.bfloat16):
        return 650e6
    if dtype == jnp.float32 and dtypes.allows_tf32(precision):
        return 330e6
    return 45e6 if jnp.issubdtype(dtype, jnp.floating) else 12e6


class Workload(NamedTuple):
    """A product's sizes. `wide` is the `[m, n]` array: the result, or the cotangent."""

    kind: Kind
    m: int
    k: int
    n: int
    groups: int
    itemsizes: tuple[int, int, int]  # Of the `[m, k]`, `[g, k, n]` and `[m, n]` arrays.
    xla_flop_per_us: float
    launch_us: float
    is_inexact: bool
    is_symbolic: bool
    members: int = 1  # Of a batch of such products, which share their launches and their scratch.

    @classmethod
    def of(cls, lhs: Any, rhs: Any, groups: Any, spec: Spec, on_gpu: bool = True) -> Self:
        """A CPU has about the balance of memory and float32 arithmetic that a GPU has."""
        sides = *lhs.shape, rhs.shape[spec.kind.letters[1].index("n")], groups
        right, result = rhs.dtype.itemsize, spec.dtype.itemsize
        stack, wide = (result, right) if spec.kind == Kind.WEIGHT_GRADIENT else (right, result)
        common = lhs.dtype if lhs.dtype == rhs.dtype else jnp.dtype(jnp.float32)
        m, k, n, groups = map(estimate, sides)
        return cls(
            *(spec.kind, m, k, n, groups),
            itemsizes=(lhs.dtype.itemsize, stack, wide),
            xla_flop_per_us=xla_flop_per_us(common, spec.precision) if on_gpu else 45e6,
            launch_us=_LAUNCH_US if on_gpu else _CPU_LAUNCH_US,
            is_inexact=bool(jnp.issubdtype(rhs.dtype, jnp.inexact)),
            is_symbolic=any(map(jax.export.is_symbolic_dim, sides)),
        )

    @property
    def is_gradient(self) -> bool:
        return self.kind == Kind.WEIGHT_GRADIENT

    @property
    def is_aligned(self) -> bool:
        return self.k % 8 == self.n % 8 == 0

    @property
    def flop(self) -> int:
        return 2 * self.m * self.k * self.n

    @property
    def bytes(self) -> tuple[int, int, int]:
        """In the order of `itemsizes`."""
        a, b, c = self.itemsizes
        return self.m * self.k * a, self.groups * self.k * self.n * b, self.m * self.n * c

    def among(self, members: int) -> Self:
        return self._replace(members=members, launch_us=self.launch_us / members)

    def passes_us(self, launches: int, moved: float) -> float:
        return launches * self.launch_us + moved / _BYTES_PER_US

    def gemm_us(self, flop: float, moved: float, rate: float | None = None) -> float:
        return self.launch_us + max(flop / (rate or self.xla_flop_per_us), moved / _BYTES_PER_US)


def masked_bytes(w: Workload) -> int:
    rows, _, wide = w.bytes
    return w.groups * (rows + wide * w.is_gradient)


def stock_us(w: Workload) -> float:
    """`lax.ragged_dot` makes a masked copy of the rows for each group, and multiplies them all."""
    _, matrices, wide = w.bytes
    copies = masked_bytes(w)
    product = w.gemm_us(w.groups * w.flop, copies + matrices + wide * (not w.is_gradient))
    return w.passes_us(2, copies + copies / w.groups) + product


def sorting_us(w: Workload) -> float:
    """Of the copies that make this one product of a batch."""
    rows, _, wide = w.bytes
    return w.passes_us(_SORTING_LAUNCHES, 2 * (rows + wide))


def _all_groups_us(w: Workload) -> float:
    rows, matrices, result = w.bytes
    copied = 0 if w.groups == 1 else w.groups * rows if w.m < w.n else matrices
    if w.itemsizes[0] == 2 and (w.m % 8 or not w.is_aligned):
        copied += (rows + w.groups * result) / 2  # XLA sometimes pads these for cuBLAS.
    product = w.gemm_us(w.groups * w.flop, rows + matrices + w.groups * result)
    return w.passes_us(3, 2 * copied + 2 * result) + product


def most_tiles(m: Any, groups: Any, height: int) -> Any:
    """Each group may end in a tile that it does not fill."""
    return jax.core.min_dim(m, m // height + groups)


def _tiled_us(w: Workload, height: int) -> float:
    rows, matrices, wide = w.bytes
    tiles = most_tiles(w.m, w.groups, height)
    padding = tiles * height / w.m
    if w.is_gradient:  # Its float32 parts take several passes to add up.
        each = 4 * tiles * w.k * w.n
        moved = (1 + padding) * (rows + wide) + 8 * each + 2 * matrices
        launches = 8 + 2 * tiles.bit_length()
    else:
        each = tiles * matrices / w.groups
        moved, launches = (1 + padding) * rows + 2 * each + (2 + padding) * wide, 8
    product = w.gemm_us(padding * w.flop, padding * (rows + wide) + each)
    return w.passes_us(launches, moved) + product


def tile_height(w: Workload) -> int:
    """Short tiles waste fewer rows, and tall ones copy fewer matrices."""
    if w.is_symbolic:
        return 128
    heights = (1 << i for i in range(LONGEST_RUN.bit_length()))
    return min(heights, key=lambda height: _tiled_us(w, height))


def xla_methods_us(w: Workload) -> dict[Method, float]:
    """Of the methods whose copies for each group, if they make any, are small."""
    times: dict[Method, float] = {"tiled": _tiled_us(w, tile_height(w))}
    room = 0 if w.is_symbolic else max(_SMALL_COPY_BYTES / w.members, 2 * sum(w.bytes))
    if masked_bytes(w) <= room:
        checks = w.is_inexact and not w.is_gradient
        check_us = w.passes_us(2 + _SYNCHRONISATION_LAUNCHES, w.bytes[1])
        times["masked"] = stock_us(w) + checks * check_us
    if not w.is_gradient and w.groups * (w.bytes[2] + w.bytes[0] * (w.m < w.n)) <= room:
        times["all_groups"] = _all_groups_us(w)
    return times


def _kernel_us(w: Workload, flop: float, rate: float, more_bytes: float = 0) -> float:
    """Our kernels skip the matrices of empty groups. A small product waits on each step of its
    sums, up to the length from which they are cut into parts."""
    rows, matrices, wide = w.bytes
    used = 1 if w.is_gradient else -math.expm1(-w.m / w.groups)
    latency_us = min(w.m if w.is_gradient else w.k, 1500) / _TERMS_PER_US
    busy_us = w.gemm_us(flop, rows + wide + used * matrices + more_bytes, rate)
    return w.launch_us + max(busy_us, w.launch_us + latency_us)


def direct_us(w: Workload) -> float:
    """The kernel that takes any alignment, in tiles of 32 x 32. It stores four columns at a time
    if n allows, and else one, which is slow. A weight gradient's stores are also slow unless n is
    a multiple of 8."""
    k = w.k + (-w.k % 32 if w.is_gradient else -w.k % 16 + 16)
    flop = 2 * (w.m + 16 * min(w.m, w.groups)) * k * (w.n + -w.n % 32)
    slowness = 4 if w.n % 4 else 2 if w.is_gradient and w.n % 8 else 0
    slow_stores = slowness * w.bytes[1 if w.is_gradient else 2]
    return _kernel_us(
        w, flop, 40e6 if w.itemsizes[0] == 2 else 32e6, sum(w.bytes) / 4 + slow_stores
    )


def _aligned_us(w: Workload) -> float:
    """The kernels that need aligned rows. Their epilogue costs about as much as 128 more terms."""
    side, rate = (
        (128, 165e6) if w.itemsizes[0] == 4 else (128, 380e6) if w.n <= 128 else (256, 680e6)
    )
    k = w.k + -w.k % 64
    m, k = (w.m + 128 * w.groups, k) if w.is_gradient else (w.m, k + 128)
    flop = 2 * m * k * (w.n + -w.n % side)
    return _kernel_us(w, flop, rate)


def padded_us(w: Workload) -> float:
    """With the copies that align k and n."""
    rows, matrices, wide = w.bytes
    odd_k, odd_n = w.k % 8 > 0, w.n % 8 > 0
    copies = [x for x, odd in [(rows, odd_k), (matrices, odd_k or odd_n), (wide, odd_n)] if odd]
    return w.passes_us(len(copies), 2 * sum(copies)) + _aligned_us(w)


def _is_narrow(w: Workload) -> bool:
    """Whether csrc/ragged/variants.h chooses the direct kernel even for aligned rows."""
    return max(w.k, w.n) <= (16 if w.is_gradient else 32) or (w.itemsizes[0] == 4 and w.n <= 16)


def pads(w: Workload) -> bool:
    """Whether to copy misaligned operands, or leave them to the direct kernel."""
    return not _is_narrow(w) and (w.is_aligned or padded_us(w) < direct_us(w))


def kernel_us(w: Workload) -> float:
    return padded_us(w) if pads(w) else direct_us(w)


def unpacking_us(w: Workload) -> float:
    """Of the kernels that read one-byte matrices; see csrc/moe/variants.h. They have no narrow
    tiles, and share a sum among warps only if its group has few rows."""
    warps = max(1, min(16 * w.groups // w.m, 6))
    latency_us = 2 * w.launch_us + w.k / (85 * warps)
    return max(latency_us, (1.2 if w.n > 64 else 2.5) * kernel_us(w))
