"""A batch of ragged products as a `vmap` of their XLA form.

With few groups or a narrow side, that takes less time than sorting the members' rows into one
product. A *member* is one example of the batch, and every operand has a leading axis of them.
"""

import functools
from typing import Any

import jax

from jax_halfops._core import extension, sharding
from jax_halfops._core.arguments import Implementation, may_be_empty
from jax_halfops._core.primitive import Site
from jax_halfops._ragged import cost, layout, native, xla
from jax_halfops._ragged.layout import Kind, Spec
from jax_halfops._ragged.matmul import Operands


def _member(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def _workload(lhs: Any, rhs: Any, groups: Any, spec: Spec, on_gpu: bool = True) -> cost.Workload:
    return cost.Workload.of(_member(lhs), _member(rhs), groups.shape[1], spec, on_gpu)


def _methods_us(w: cost.Workload, members: int) -> dict[cost.Method, float]:
    """The tiled method is left out, since its scratch would grow with the batch."""
    each = cost.xla_methods_us(w.among(members))
    return {method: members * us for method, us in each.items() if method != "tiled"}


def can_map(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    local_groups: jax.Array,
    *bias: jax.Array,
    spec: Spec,
    implementation: Implementation,
) -> bool:
    """Members that share their matrices are always sorted, which sums their gradients unrounded."""
    shares_matrices = spec.kind != Kind.WEIGHT_GRADIENT and rhs.ndim == lhs.ndim
    shapes = [x.shape for x in (lhs, rhs, sizes, local_groups)]
    is_symbolic = any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)
    if implementation == "native" or bias or shares_matrices or is_symbolic:
        return False
    return not may_be_empty(*shapes)


def beat_sorting(
    lhs: Any, rhs: Any, _sizes: Any, local_groups: Any, spec: Spec, implementation: Implementation
) -> bool:
    w, members = _workload(lhs, rhs, local_groups, spec), lhs.shape[0]
    whole = w._replace(m=members * w.m, groups=members * w.groups)
    ways_us = list(cost.xla_methods_us(whole).values())
    if implementation is None and native.takes(lhs, rhs, spec):
        if not native.may_leave_to_xla(_member(lhs), _member(rhs), w.groups, spec):
            return False
        ways_us.append(cost.kernel_us(whole))
    sorted_us = cost.sorting_us(whole) + min(ways_us)
    return any(us < sorted_us for us in _methods_us(w, members).values())


def abstract_eval(lhs: Any, rhs: Any, _sizes: Any, local_groups: Any, spec: Spec, **_: Any) -> Any:
    shape = lhs.shape[0], *spec.result_shape(*map(_member, (lhs, rhs, local_groups)))
    whole = lhs.sharding.update(spec=jax.P())
    return lhs.update(shape=shape, dtype=spec.dtype, sharding=whole, weak_type=False)


def labels(*operands: Any, spec: Spec, **_: Any) -> sharding.Labels:
    *given, result = (
        ["member", *[None] * rank]
        for rank in (*(x.ndim - 1 for x in operands), len(spec.kind.letters[2]))
    )
    return sharding.Labels(given, [result])


def product(*operands: jax.Array, spec: Spec, site: Site) -> jax.Array:
    lhs, matrices, _, groups = operands
    w = _workload(lhs, matrices, groups, spec, site.platform in extension.GPU_PLATFORMS)
    times = _methods_us(w, len(lhs))
    by_method = functools.partial(xla.by_method, min(times, key=times.__getitem__))

    def member(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, groups: jax.Array) -> jax.Array:
        x = Operands(lhs, rhs, layout.local_bounds(sizes, groups, len(lhs)), None, spec, site)
        return by_method(x, spec.result_shape(lhs, rhs, groups), w, matrices)

    return jax.vmap(member)(*operands)
