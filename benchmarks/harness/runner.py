"""Compiles, checks and times cases, and saves each result as it comes."""

import functools
import importlib
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

import jax_halfops as ho
from benchmarks.cases import OPS, OTHER_OPS
from benchmarks.harness import batches, record, timing
from benchmarks.harness.case import Case

PEERS = ("default", "jax", "others", "torch")
THREADS = 12
NO_GPU = "the benchmarks need an NVIDIA GPU; `python -m jax_halfops` times any device"


class Entry(NamedTuple):
    op: str
    suite: str
    case: Case

    @property
    def key(self) -> str:
        return record.key(self.case.name, self.suite)


class Task(NamedTuple):
    entry: Entry
    peers: Collection[str]  # What is timed beside `implementation="native"`.
    log: record.Log


def all_cases() -> Iterator[Entry]:
    """Each op's module has `SUITES`, which maps a suite's name to a function that yields cases."""
    for op in (*OPS, *OTHER_OPS):
        for suite, cases in importlib.import_module(f"benchmarks.cases.{op}").SUITES.items():
            yield from (Entry(op, suite, case) for case in cases())


def start_gpu() -> bool:
    """Whether there is one. Call this before JAX's first use of it, to leave PyTorch its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return jax.default_backend() == "gpu"


def _compiled(calls: dict[str, Any], inputs: Any) -> dict[str, Compiled]:
    return {name: jax.jit(call).lower(*inputs).compile() for name, call in calls.items()}


def _peers(task: Task) -> dict[str, Compiled]:
    case = task.entry.case
    chosen = {k: x for k, x in case.peers.items() if (k if k == "jax" else "others") in task.peers}
    return _compiled(chosen, case.inputs(jax.random.key(0))) if chosen else {}


def _ours(task: Task) -> dict[str, Compiled]:
    """Compiles our calls, and checks their results."""
    case = task.entry.case
    inputs = case.inputs(jax.random.key(0))
    ours = {"native": "native"} | ({"default": None} if "default" in task.peers else {})
    calls = {name: functools.partial(case.ours, implementation=ours[name]) for name in ours}
    compiled = _compiled(calls, inputs)
    for call in compiled.values():
        case.check(call(*inputs), *inputs)
    return compiled


def _failure(error: Exception) -> str:
    """Text, since the error itself would keep the case's arrays on the GPU."""
    kind = "WRONG RESULT" if isinstance(error, AssertionError) else f"FAILED {type(error).__name__}"
    return f"{kind} {error}"


def _prepared(tasks: Sequence[Task], threads: int) -> Iterator[tuple[Task, Any]]:
    """Each task with its compiled calls, or with the text of its failure."""
    plain = [x for x in tasks if not x.entry.case.is_accelerated]
    accelerated = [x for x in tasks if x.entry.case.is_accelerated]
    stock = {}

    def prepare(task: Task) -> dict[str, Compiled] | str:
        try:
            is_accelerated = task.entry.case.is_accelerated
            return _ours(task) | (stock[id(task)].result() if is_accelerated else _peers(task))
        except Exception as error:
            return _failure(error)

    yield from ((x, ready.result()) for x, ready in batches.prepared(prepare, plain, threads))
    if not accelerated:
        return
    with ThreadPoolExecutor(threads) as pool:  # `accelerate` would reach the peers too.
        stock |= {id(task): pool.submit(_peers, task) for task in accelerated}
    ho.accelerate()
    try:
        for task, ready in batches.prepared(prepare, accelerated, threads):
            yield task, ready.result()
    finally:
        ho.accelerate(False)


def _measure(task: Task, compiled: dict[str, Compiled], copy_rate: float) -> record.Result:
    op, suite, case = task.entry
    sets = timing.input_sets(case.inputs, case.rotates_tokens)
    timings = {name: timing.time_jax(call, sets) for name, call in compiled.items()}
    us = {name: each.us for name, each in timings.items()}
    if "torch" in task.peers and case.torch:
        us["torch"] = timing.time_torch(case.torch, sets).us
    return {
        "op": op,
        "suite": suite,
        "case": case.name,
        "floor_us": round(case.traffic_bytes / copy_rate, 2),
        **({"flop": case.flop} if case.is_compute_bound else {}),
        "bar_us": case.bar_us,
        **({"varies": case.varies} if case.varies else {}),
        "us": {name: round(time, 2) for name, time in us.items()},
        "launches_us": [round(time, 2) for _, time in timings["native"].kernels],
        "scratch_bytes": compiled["native"].memory_analysis().temp_size_in_bytes,
    }


def _summary(result: record.Result) -> str:
    us, bar, flop = result["us"], result["bar_us"], result.get("flop")
    bound = (
        f"{flop / us['native'] / 1e6:.0f} TFLOP/s" if flop else f"floor {result['floor_us']:.1f}"
    )
    parts = [f"{result['case']:<52} {bound}"]
    if bar:
        parts.append(f"bar {bar:g}" + (" MISSED" if us["native"] > bar else ""))
    parts += [f"{name} {time:.1f}" for name, time in us.items()]
    return "  ".join([*parts, f"launches {result['launches_us']}"])


def run(tasks: Sequence[Task], threads: int = THREADS) -> str | None:
    """Names the cases that failed, if any. Those get no result, and do not stop the others."""
    if not tasks:
        return None
    copy_rate = timing.copy_rate()
    conditions = {"torch": timing.torch_version(), "copy_tb_per_s": round(copy_rate / 1e6, 3)}
    print(record.environment() | conditions, "times in microseconds", sep="\n", flush=True)
    failed = []
    for task, ready in _prepared(tasks, threads):
        try:
            result = ready if isinstance(ready, str) else _measure(task, ready, copy_rate)
        except RuntimeError as error:  # Such as a lack of memory.
            result = _failure(error)
        if isinstance(result, str):
            failed.append(task.entry.case.name)
            print(f"{failed[-1]}: {result}", flush=True)
        else:
            task.log.add(result, [task.entry.op], **conditions)
            print(_summary(result), flush=True)
    return f"wrong results or failures: {', '.join(failed)}" if failed else None
