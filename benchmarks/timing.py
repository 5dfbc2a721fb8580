"""Times a call as the sum of its kernels' durations, which CUPTI reports."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

CALLS = 16
# Inputs rotate among enough sets to outgrow the L2 cache.
_ROTATED_BYTES = 200e6
_MOST_SETS = 8

InputSets = Sequence[Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Timing:
    us: float
    kernels: list[tuple[str, float]]  # Each launch's name and median time.


class _Rotation:
    """Calls a function on each input set in turn.

    The profiler jits whatever lacks `trace` and `lower`; having them lets it time any callable.
    """

    trace = lower = NotImplemented

    def __init__(self, call: Callable[..., Any], sets: InputSets) -> None:
        self._call, self._sets = call, itertools.cycle(sets)

    def __call__(self) -> None:
        self._call(*next(self._sets))


def input_sets(make: Callable[[jax.Array], Sequence[jax.Array]]) -> InputSets:
    first = make(jax.random.key(0))
    size = sum(x.nbytes for x in jax.tree.leaves(first))
    count = min(_MOST_SETS, math.ceil(_ROTATED_BYTES / max(1, size)))
    return jax.block_until_ready([first, *(make(jax.random.key(i)) for i in range(1, count))])


def time_blocking(call: Callable[..., Any], sets: InputSets) -> Timing:
    """The median over calls of a function that returns once its kernels have finished."""
    rotation = _Rotation(call, sets)
    measure = functools.partial(profiler.Cupti(finalize=False).measure, rotation, aggregate=False)
    try:
        _, calls = measure(iterations=CALLS)()
    except RuntimeError:  # The profiler cannot tell calls apart whose kernels change their order.
        calls = [measure()()[1] for _ in range(CALLS)]
    if calls is None:
        return Timing(0.0, [])
    launches = zip(*calls, strict=False)
    return Timing(
        us=1e3 * statistics.median(sum(ms for _, ms in call) for call in calls),
        kernels=[(each[0][0], 1e3 * statistics.median(ms for _, ms in each)) for each in launches],
    )


def time_jax(function: Callable[..., Any], sets: InputSets) -> Timing:
    return time_blocking(lambda *inputs: jax.block_until_ready(function(*inputs)), sets)


def copy_rate() -> float:
    """Bytes read plus bytes written per microsecond, by a kernel that streams 1 GiB."""
    x = jax.random.bits(jax.random.key(0), (1 << 28,), jnp.uint32)
    return 2 * x.nbytes / time_jax(jax.jit(jnp.invert), [[x]]).us
