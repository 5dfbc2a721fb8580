"""Times a call as the sum of its kernels' durations, which PyTorch's profiler reads from CUPTI."""

import dataclasses
import importlib
import importlib.metadata
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

CALLS = 16
_ATTEMPTS = 4  # The profiler can miss a kernel at either end of a trace.
# Inputs rotate among enough sets to outgrow the L2 cache.
_ROTATED_BYTES = 200e6
_MOST_SETS = 8

InputSets = Sequence[Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Timing:
    us: float
    kernels: list[tuple[str, float]]  # Each launch's name and median time.


def input_sets(make: Callable[[jax.Array], Sequence[Any]], shares: bool = False) -> InputSets:
    """If it `shares`, only the first input differs between them."""
    first = make(jax.random.key(0))
    own = 1 if shares else len(first)
    size = sum(x.nbytes for x in jax.tree.leaves(first[:own]))
    count = min(_MOST_SETS, math.ceil(_ROTATED_BYTES / max(1, size)))
    rest = ([*make(jax.random.key(i))[:own], *first[own:]] for i in range(1, count))
    return jax.block_until_ready([first, *rest])


def launches(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and time of each kernel or copy that `run` queues and waits for, whoever made it.

    JAX's own wrapper of CUPTI does not start beside the CUDA 13.0 that PyTorch pins.
    """
    torch = importlib.import_module("torch")
    on_gpu = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=on_gpu, acc_events=True) as profiler:
        run()
    events = [x for x in profiler.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda x: x.time_range.start)
    return [(x.name, x.time_range.elapsed_us()) for x in events]


def time_blocking(call: Callable[..., Any], sets: InputSets) -> Timing:
    """The median over calls of a function that returns once its kernels have finished."""
    rotation = itertools.cycle(sets)

    def run() -> None:
        for inputs in itertools.islice(rotation, CALLS):
            call(*inputs)

    call(*next(rotation))
    for _ in range(_ATTEMPTS):
        kernels = [x for x in launches(run) if not x[0].startswith(("Memcpy", "Memset"))]
        count, stray = divmod(len(kernels), CALLS)
        if not stray:
            break
    else:
        raise RuntimeError(f"{CALLS} calls launched {len(kernels)} kernels, so they are not alike")
    calls = [kernels[i * count : (i + 1) * count] for i in range(CALLS)]
    return Timing(
        us=statistics.median(sum(us for _, us in each) for each in calls),
        kernels=[
            (each[0][0], statistics.median(us for _, us in each))
            for each in zip(*calls, strict=True)
        ],
    )


def time_jax(function: Callable[..., Any], sets: InputSets) -> Timing:
    return time_blocking(lambda *inputs: jax.block_until_ready(function(*inputs)), sets)


def time_torch(function: Callable[..., Any], sets: InputSets) -> Timing:
    """`function` takes the `torch` module, and the inputs as tensors."""
    torch = importlib.import_module("torch")

    def call(*tensors: Any) -> None:
        function(torch, *tensors)
        torch.cuda.synchronize()

    timing = time_blocking(call, [[torch.from_dlpack(x) for x in each] for each in sets])
    torch.cuda.empty_cache()
    return timing


def torch_version() -> str:
    return importlib.metadata.version("torch")


def copy_rate() -> float:
    """Bytes read plus bytes written per microsecond, by a kernel that streams 1 GiB."""
    x = jax.random.bits(jax.random.key(0), (1 << 28,), jnp.uint32)
    return 2 * x.nbytes / time_jax(jax.jit(jnp.invert), [[x]]).us
