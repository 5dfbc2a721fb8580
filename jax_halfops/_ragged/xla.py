"""A ragged product in plain XLA, by whichever of three methods is estimated to be fastest.

`tiled.py` has the general one. The two here do the work of every group on every row, in fewer
launches and with no gather of matrices. That wins with few groups, few rows or a narrow side.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import extension, sharding
from jax_halfops._core.primitive import Site
from jax_halfops._ragged import cost, layout, tiled
from jax_halfops._ragged.layout import Kind, Spec
from jax_halfops._ragged.matmul import Operands


def _finish_rows(x: Operands, total_of: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`total_of` gets each row's group. Rows that have none become zero."""
    rows = lax.iota(jnp.int32, x.lhs.shape[0])
    groups = layout.count_reached(x.bounds[1:-1], rows)
    result = x.finish(total_of(groups), groups)
    is_used = (rows >= x.bounds[0]) & (rows < x.bounds[-1])
    return jnp.where(is_used[:, None], result, jnp.zeros_like(result))


def _all_groups(x: Operands) -> jax.Array:
    """Multiplies all rows by each matrix, and keeps each row's own result."""
    (m, k), n = x.lhs.shape, x.rhs.shape[1 if x.spec.kind == Kind.TRANSPOSED else 2]
    # XLA would transpose the matrices to share the rows, so repeat the rows if they are smaller.
    totals = x.multiply(jnp.broadcast_to(x.lhs, (x.groups if m < n else 1, m, k)), x.rhs)
    return _finish_rows(
        x, lambda groups: totals.at[groups, lax.iota(jnp.int32, m)].get(mode="promise_in_bounds")
    )


def _masked(
    x: Operands, shape: tuple[int, ...], workload: cost.Workload, matrices: jax.Array
) -> jax.Array:
    """Gives each group a copy of the rows, in which those of other groups are zero."""
    rows = lax.iota(jnp.int32, x.lhs.shape[0])[None]
    is_member = ((rows >= x.bounds[:-1, None]) & (rows < x.bounds[1:, None]))[..., None]

    def masked(each: jax.Array) -> jax.Array:
        return jnp.where(is_member, each[None], jnp.zeros_like(each[None]))

    if x.spec.kind == Kind.WEIGHT_GRADIENT:
        return x.finish(x.multiply(masked(x.lhs), masked(x.rhs)))

    def as_one_product() -> jax.Array:
        (m, n), is_transposed = shape, x.spec.kind == Kind.TRANSPOSED
        stacked = x.rhs.swapaxes(0, 1).reshape(n, -1) if is_transposed else x.rhs.reshape(-1, n)
        total = x.multiply(masked(x.lhs).swapaxes(0, 1).reshape(m, -1), stacked)
        return x.finish(total) if x.bias is None else _finish_rows(x, lambda _: total)

    if not workload.is_inexact:
        return as_one_product()
    # Zero times an infinite weight would put a NaN into the rows of the other groups.
    is_finite = jnp.isfinite(matrices).all()
    return lax.cond(is_finite, as_one_product, lambda: tiled.product(x, shape, workload))


def by_method(
    method: cost.Method,
    x: Operands,
    shape: tuple[int, ...],
    workload: cost.Workload,
    matrices: jax.Array,
) -> jax.Array:
    """Under `vmap`, `matrices` are those of all members, so that all take the same branch."""
    with jax.named_scope(f"ragged_dot_{method}"):
        if method == "masked":
            return _masked(x, shape, workload, matrices)
        return _all_groups(x) if method == "all_groups" else tiled.product(x, shape, workload)


def product(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    local_groups: jax.Array,
    bias: jax.Array | None = None,
    *,
    spec: Spec,
    site: Site,
) -> jax.Array:
    shape = spec.result_shape(lhs, rhs, local_groups)
    if 0 in (lhs.shape[0], *shape, *local_groups.shape) or (0 in lhs.shape and bias is None):
        return sharding.vary_alike(jnp.zeros(shape, spec.dtype), lhs)[0]
    x = Operands(lhs, rhs, layout.local_bounds(sizes, local_groups, lhs.shape[0]), bias, spec, site)
    if 0 in lhs.shape:
        return _finish_rows(x, lambda _: x.zeros(shape, jnp.result_type(bias)))
    workload = cost.Workload.of(lhs, rhs, x.groups, spec, site.platform in extension.GPU_PLATFORMS)
    times = cost.xla_methods_us(workload)
    return by_method(min(times, key=times.__getitem__), x, shape, workload, rhs)
