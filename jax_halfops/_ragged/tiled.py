"""The XLA form's general method: it cuts each group into tiles of one height, gathers them, and
multiplies many at once as a batch. A group's last tile is padded.

    rows    | group 0         | group 1 | group 3     |
    tiles   | 0   | 1   | 2 ..| 3   |4 .| 5   | 6   |7.|

A step takes as many tiles as fit a fixed amount of scratch, so small products take one step, and
the steps of large ones each fill the device.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core.arguments import estimate
from jax_halfops._ragged import cost, layout
from jax_halfops._ragged.layout import Kind
from jax_halfops._ragged.matmul import Operands

_STEP_BYTES = 256 << 20  # Smaller steps lose more to their launches; larger ones take more memory.
# To skip the steps that are all padding, the host must wait for each. That pays only in long loops.
_FEW_STEPS = 4


class Tiles(NamedTuple):
    """Those of one step."""

    groups: jax.Array  # [tiles]
    rows: jax.Array  # [tiles, height]
    is_real: jax.Array  # [tiles, height]: False for padding.
    is_first: jax.Array  # [tiles]: whether it is the first of its group,
    is_last: jax.Array  # and the last.


def over_tiles(
    x: Operands, height: int, at_once: int, step: Callable[[Any, Tiles], Any], carry: Any
) -> Any:
    counts = (jnp.diff(x.bounds) + (height - 1)) // height
    ends = layout.running_total(counts)

    def body(index: Any, carry: Any) -> Any:
        tiles = jnp.asarray(index, jnp.int32) * at_once + lax.iota(jnp.int32, at_once)
        # Tiles past the last are all padding, after the end of the last group.
        groups = layout.count_reached(ends[:-1], tiles)
        within = jnp.minimum(tiles - (ends - counts)[groups], counts[groups])
        rows = (x.bounds[groups] + within * height)[:, None] + lax.iota(jnp.int32, height)[None]
        is_real = rows < x.bounds[groups + 1][:, None]
        return step(carry, Tiles(groups, rows, is_real, within == 0, within == counts[groups] - 1))

    most_steps = -(-cost.most_tiles(x.lhs.shape[0], x.groups, height) // at_once)
    if estimate(most_steps) <= _FEW_STEPS:
        return lax.fori_loop(0, most_steps, body, carry) if most_steps > 1 else body(0, carry)
    steps = (ends[-1] + at_once - 1) // at_once
    return lax.fori_loop(jnp.zeros_like(steps), steps, body, carry)


def tiles_at_once(x: Operands, height: int, room: int, workload: cost.Workload) -> int:
    """Steps are even. Symbolic sizes may turn out tiny, so they get small ones."""
    most, room = cost.most_tiles(x.lhs.shape[0], x.groups, height), max(1, room)
    return min(room, 32) if workload.is_symbolic else math.ceil(most / math.ceil(most / room))


def put(result: jax.Array, places: jax.Array, is_kept: jax.Array, values: jax.Array) -> jax.Array:
    """The dropped values get distinct places too, so that XLA needs no atomics."""
    beyond = lax.iota(jnp.int32, places.size).reshape(places.shape)
    places = jnp.where(is_kept, places, jnp.asarray(result.shape[0], jnp.int32) + beyond)
    return result.at[places].set(values, mode="drop", unique_indices=True)


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].get(mode="clip")


def _add_within_groups(is_first: jax.Array, parts: jax.Array) -> jax.Array:
    """Running sums that start anew with each group. Unlike a scatter's, their order is fixed."""

    def add(earlier: Any, later: Any) -> Any:
        return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1] + later[1])

    return lax.associative_scan(add, (is_first[:, None, None], parts))[1]


def product(x: Operands, shape: tuple[Any, ...], workload: cost.Workload) -> jax.Array:
    height, (_, _, k, n, *_) = cost.tile_height(workload), workload
    tile_bytes = max(4, x.common_dtype.itemsize) * (height * (k + n) + k * n)
    at_once = tiles_at_once(x, height, _STEP_BYTES // tile_bytes, workload)
    result = x.zeros(shape, x.spec.dtype)

    def fill_rows(result: jax.Array, tiles: Tiles) -> jax.Array:
        total = x.multiply(take(x.lhs, tiles.rows), take(x.rhs, tiles.groups))
        return put(result, tiles.rows, tiles.is_real, x.finish(total, tiles.groups[:, None]))

    if x.spec.kind != Kind.WEIGHT_GRADIENT:
        return over_tiles(x, height, at_once, fill_rows, result)

    def partial_sums(tiles: Tiles) -> jax.Array:
        taken = (take(each, tiles.rows) for each in (x.lhs, x.rhs))
        a, b = (jnp.where(tiles.is_real[..., None], each, jnp.zeros_like(each)) for each in taken)
        return x.multiply(a, b, is_final=False)

    def fill_matrices(carry: Any, tiles: Tiles) -> Any:
        """A group's sum so far passes from step to step."""
        result, so_far = carry
        parts = partial_sums(tiles)
        continues = ((lax.iota(jnp.int32, at_once) == 0) & ~tiles.is_first)[:, None, None]
        totals = _add_within_groups(tiles.is_first, jnp.where(continues, so_far + parts, parts))
        return put(result, tiles.groups, tiles.is_last, x.finish(totals)), totals[-1:]

    wide = jax.eval_shape(lambda a, b: x.multiply(a[:1], b[:1], is_final=False), x.lhs, x.rhs).dtype
    return over_tiles(x, height, at_once, fill_matrices, (result, x.zeros((1, *shape[1:]), wide)))[
        0
    ]
