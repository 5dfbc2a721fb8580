"""Measures again the stale results that depend on some ops. With no op, lists what is stale.

A result is stale once the code that it ran has changed, or the version of JAX. Each result is
saved as it comes, so the same command continues a run that was stopped.
"""

import argparse
import collections
import importlib
import multiprocessing
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import bars
from benchmarks.harness import record, runner, sources

_JAX = ("default", "jax")
_THREADS_FOR_LAYERS = 7  # More would not fit the GPU: a layer and its check take up to 10 GB.
# Each file of cases, with its suites and their peers. A suite is that of one op, or of "all".
SUITES: dict[str, dict[tuple[str, str], Collection[str]]] = {
    "kernels": {("all", suite): runner.PEERS for suite in ("bars", "unsorted", "argsort")},
    "experts": {("all", x): ["torch"] for x in ("experts", "skew", "unused", "pipelined")},
    "moe": {("moe", "moe"): ["others"], ("moe", "moe_skew"): (), ("moe", "moe_variants"): ()},
    "quantized": {("quantized", x): () for x in ("quantized", "quantized_variants")},
    "sample": {
        ("sample", "sample"): runner.PEERS,
        ("sample", "logits"): (),
        ("sample", "filter"): (),
    },
    "dot_general": {("dot", "dot_general"): (*_JAX, "others")},
    "sweeps": {
        ("top_k", "bars"): (),  # The cases that `data` varies, timed in the same run.
        ("top_k", "data"): (),
        ("top_k", "variants"): (),
        ("all", "sweep"): _JAX,
        ("dot", "dtypes"): _JAX,
    },
}
# These variants are timed beside JAX, unlike the rest of their suite.
_BESIDE_JAX = ("quarter full", "backward")


class Script(NamedTuple):
    """A module of `benchmarks` with a `main(argv)`, which writes the results file of its name."""

    ops: Collection[str]
    arguments: str = ""  # `{ops}` stands for the ops that are being renewed.


SCRIPTS = {
    "wall_clock": Script(sources.OPS, "--resume --ops {ops}"),
    "half_sums": Script(["dot"]),
    "gelu_error": Script(["gelu"]),
    "dense_accuracy": Script(["dense"]),
    "quantized_accuracy": Script([]),  # It runs no kernel and downloads a model, so run it alone.
    "switch_sweep": Script(["top_k"], "--resume --seed 2 --points 168"),
    "ragged_sweep": Script(["ragged"], "--resume --seed 8 --points 70"),
    "gemma_layer": Script(["ragged", "top_k"], "--resume"),
    "dot_sweep": Script(["dot"], "--resume --seed 5 --points 60"),
    "dot_rules": Script(["dot"], "--resume --seed 11"),
}


class Stale(NamedTuple):
    ops: Collection[str]  # All that the result depends on.
    reasons: list[str]


def _cases(name: str) -> dict[str, tuple[runner.Entry, Collection[str]]]:
    """What belongs in a file, by key, with the peers."""
    return {
        entry.key: (entry, ["jax"] if entry.case.name.endswith(_BESIDE_JAX) else peers)
        for entry in runner.all_cases()
        for (op, suite), peers in SUITES[name].items()
        if suite == entry.suite and op in (entry.op, "all")
    }


def _latest(name: str, output: Path) -> Path:
    path = output / f"{name}.json"
    return path if path.exists() else record.RESULTS / path.name


def stale(name: str, output: Path) -> Iterator[Stale]:
    path = _latest(name, output)
    results = record.load(path) if path.exists() else []
    if name in SUITES:
        cases, keys = _cases(name), set(map(record.key_of, results))
        for key, (entry, _) in cases.items():
            if key not in keys:
                yield Stale(sources.with_used([entry.op]), ["not measured"])
        for x in results:
            if record.key_of(x) not in cases:
                yield Stale(x["stamp"]["sources"], ["no longer a case"])
        results = [x for x in results if record.key_of(x) in cases]
    else:
        for _ in record.unmeasured(path) if path.exists() else [name]:
            yield Stale(sources.with_used(SCRIPTS[name].ops), ["not measured"])
    for x in results:
        if changed := record.changes(x):
            yield Stale(x["stamp"]["sources"], [f"{each} changed" for each in changed])


def _print_stale(names: list[str], output: Path) -> None:
    for name in names:
        each = list(stale(name, output))
        reasons = collections.Counter(reason for x in each for reason in x.reasons)
        why = ", ".join(f"{reason} ({count})" for reason, count in reasons.items())
        print(f"{name + '.json':<20}", f"{len(each):>4} stale: {why}" if each else "     current")


def _run_cases(names: list[str], ops: list[str], output: Path) -> str | None:
    """The files share one process, since starting JAX and PyTorch takes a while."""
    if not runner.start_gpu():
        return runner.NO_GPU
    tasks = []
    for name in names:
        log, cases = record.Log(output / f"{name}.json", keeps=True), _cases(name)
        log.plan(cases)
        tasks += [
            runner.Task(entry, peers, log)
            for key, (entry, peers) in cases.items()
            if log.needs(key) and set(ops) & set(sources.with_used([entry.op]))
        ]
    return runner.run(tasks, _THREADS_FOR_LAYERS if "moe" in names else runner.THREADS)


def _run_script(names: list[str], ops: list[str], output: Path) -> str | None:
    (name,) = names
    arguments = SCRIPTS[name].arguments.format(ops=" ".join(ops)).split()
    module = importlib.import_module(f"benchmarks.{name}")
    return module.main([*arguments, "--output", str(output / f"{name}.json")])


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no benchmark inherits another's GPU memory, profiler or `accelerate`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _renew(names: list[str], ops: list[str], output: Path) -> str | None:
    due = [x for x in names if any(set(ops) & set(each.ops) for each in stale(x, output))]
    suites = [x for x in due if x in SUITES]
    steps = [(_run_cases, suites)] * bool(suites)
    steps += [(_run_script, [x]) for x in due if x in SCRIPTS]
    before, failures = bars.recorded(), []
    output.mkdir(parents=True, exist_ok=True)
    for function, group in steps:
        for path in (_latest(name, output) for name in group):
            if path.exists() and not path.parent.samefile(output):
                shutil.copyfile(path, output / path.name)
        start = time.monotonic()
        try:
            failures.append(_in_new_process(function, group, ops, output))
        except Exception:
            failures.append(f"{', '.join(group)} failed:\n{traceback.format_exc()}")
        print(f"{', '.join(group)}: {time.monotonic() - start:.0f} s", flush=True)
        if failures[-1] == runner.NO_GPU:
            return runner.NO_GPU
    _print_stale(names, output)
    paths = [output / f"{name}.json" for name in names]
    failures.append(bars.lost(before, (x for p in paths if p.exists() for x in record.load(p))))
    return "\n".join(filter(None, failures)) or None


def main(argv: list[str] | None = None) -> str | None:
    files, ops = [*SUITES, *SCRIPTS], ", ".join(sources.OPS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.renew", description=__doc__)
    parser.add_argument("ops", nargs="*", help=f"among {ops}, or all")
    parser.add_argument("--files", nargs="+", choices=files, default=files, help="only these")
    parser.add_argument(
        "--output",
        type=Path,
        default=record.RESULTS,
        help="a folder for the renewed files, in place of benchmarks/results",
    )
    parser.add_argument("--commit", help="for the stamps, where git cannot tell")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.ops) - {*sources.OPS, "all"}:
        parser.error(f"no op is named {', '.join(unknown)}; choose among {ops}, or all")
    if not arguments.ops:
        return _print_stale(arguments.files, arguments.output)
    if not (commit := arguments.commit or record.commit()):
        parser.error("git cannot name this tree's commit; pass it as --commit")
    os.environ[record.COMMIT_VARIABLE] = commit
    chosen = list(sources.OPS) if "all" in arguments.ops else arguments.ops
    return _renew(arguments.files, chosen, arguments.output)


if __name__ == "__main__":
    sys.exit(main())
