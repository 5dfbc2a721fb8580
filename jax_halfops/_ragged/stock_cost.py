"""Estimates, in microseconds, our ways to run a call of JAX's ragged product, and JAX's own.

The switch must never lose, so ours are taken at their worst and JAX's at its best.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_halfops._core.verdict import LARGE_EXPANSION_BYTES
from jax_halfops._ragged import cost, native
from jax_halfops._ragged.layout import Kind, Spec

_MARGIN_US = 2  # XLA's smallest kernels finish sooner than the estimates say.
# By how much an estimate of ours may be too low: the kernels', and that of any other way.
_ROUGH, _VERY_ROUGH = 1.4, 2
_LINK_BYTES_PER_US = 3e5  # NVLink's, in a collective.
_COLLECTIVE_US = 20


class Call(NamedTuple):
    """`lhs` and `rhs` are the types of one member of the batch."""

    lhs: Any
    rhs: Any
    groups: Any
    spec: Spec
    batch: int
    copies_matrices: bool  # Whether XLA must make them for us, though not for itself.

    @property
    def is_narrow(self) -> bool:
        return self.rhs.dtype.itemsize == 1

    @property
    def has_kernel(self) -> bool:
        return self.is_narrow or native.takes(self.lhs, self.rhs, self.spec)

    @property
    def workload(self) -> cost.Workload:
        return cost.Workload.of(self.lhs, self.rhs, self.groups, self.spec)

    def resized(self, m: Any, groups: Any) -> "Call":
        first = m if self.spec.kind == Kind.WEIGHT_GRADIENT else groups
        lhs, rhs = (
            jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype)
            for size, x in [(m, self.lhs), (first, self.rhs)]
        )
        return self._replace(lhs=lhs, rhs=rhs, groups=groups)


def _stock_us(call: Call) -> float:
    w = call.workload
    if call.is_narrow:  # XLA may widen the matrices inside a product of halves.
        w = w._replace(xla_flop_per_us=cost.xla_flop_per_us(call.lhs.dtype, None))
    once = 3 * w.launch_us
    return once + call.batch * (cost.stock_us(w) - once)


def _ours_us(call: Call) -> float:
    whole = call.resized(call.batch * call.lhs.shape[0], call.batch * call.groups)
    w = whole.workload
    # XLA may fuse a cast of a gradient into its own product, but not into ours.
    copies_us = w.passes_us(1, 2 * w.bytes[1]) * (call.copies_matrices or w.is_gradient)
    if call.batch > 1:
        copies_us += _ROUGH * cost.sorting_us(w)
    if call.is_narrow:
        return copies_us + _ROUGH * cost.unpacking_us(w)
    if not call.has_kernel:
        return copies_us + _VERY_ROUGH * min(cost.xla_methods_us(w).values())
    # On wide, aligned halves the kernels are near the hardware's limit.
    are_halves = call.lhs.dtype == call.rhs.dtype != jnp.float32
    is_sure = are_halves and w.is_aligned and min(w.k, w.n) >= 256 and call.groups != 1
    return copies_us + (1 if is_sure else _ROUGH) * native.estimate_us(*whole[:4])


def is_faster(call: Call) -> bool:
    return _ours_us(call) + _MARGIN_US < _stock_us(call)


def saves_much_memory(call: Call) -> bool:
    """Whether JAX's copies of the rows are large, and outweigh all that either of us must move."""
    w = call.workload
    copies = cost.masked_bytes(w)
    return call.batch * copies > LARGE_EXPANSION_BYTES and copies > 2 * sum(w.bytes)


def is_faster_on_mesh(call: Call, parts: int, devices: int) -> bool:
    """With the rows in so many `parts`. No sharding is known yet, so this holds for the worst: we
    must fetch every operand and send the result, while XLA divides its work and sends nothing."""
    w = call.workload
    rows, matrices, wide = w.bytes
    if w.is_gradient:  # An all-reduce sends each float32 sum twice.
        matrices = 8 * w.groups * w.k * w.n * (parts > 1)
    sent = (rows + wide) / parts + matrices * (devices - 1) / devices
    sending_us = 3 * _COLLECTIVE_US + sent / _LINK_BYTES_PER_US
    return _ours_us(call.resized(w.m // parts, w.groups)) + sending_us < _stock_us(call) / devices
