"""Runs the stress tests as parallel processes, each under the tool that it needs."""

import argparse
import dataclasses
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
sys.path[0] = str(FOLDER.parent)

from stress import EXACT_PARTS, PARTS, harness  # noqa: E402

TOOLS = ["racecheck", "initcheck", "memcheck", "synccheck"]
CLEAN = "ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards"
SANITIZER_ATTEMPTS = 6  # The tool itself sometimes crashes as a test starts.
FIRST_PORT = 49152  # The default of compute-sanitizer.


@dataclasses.dataclass
class Job:
    name: str
    tests: str
    tool: str = ""
    report: str = ""  # What the log must show, where a fault is planted.
    ours: bool = True  # Whether the tool watches only our own kernels.
    allocator: str = "default"
    alone: bool = False


def all_jobs():
    parts = range(PARTS)
    fault = "test_paths.py::test_a_fault_for_the_sanitizer"
    return [
        *(Job(f"exact-{i}", f"test_exact.py -k counts[{i}]") for i in range(EXACT_PARTS)),
        *(Job(f"ragged-{i}", f"test_ragged.py -k counts[{i}]") for i in range(EXACT_PARTS)),
        *(Job(f"moe-{i}", f"test_moe.py -k counts[{i}]") for i in range(EXACT_PARTS)),
        *(Job(f"quantized-{i}", f"test_quantized.py -k counts[{i}]") for i in range(EXACT_PARTS)),
        Job("quantized-unmapped", "test_quantized.py -k unmapped"),
        Job("moe-unmapped", "test_moe.py -k unmapped"),
        Job("unmapped", "test_ragged.py -k unmapped"),
        Job("unmapped-planted", "test_ragged.py -k planted", report="CUDA driver error 700"),
        *(Job(f"garbage-{i}", f"test_paths.py -k change_nothing[{i}]") for i in (0, 1)),
        Job("garbage-blas", "test_paths.py -k remembered"),
        *(Job(f"random-{i}", f"test_random.py -k oracles[{i}]") for i in parts),
        # XLA's pool would keep every size that it has seen.
        Job("huge", "test_huge.py", allocator="platform"),
        Job("runtime", "test_runtime.py"),
        Job("coverage", "test_paths.py -k every_kernel or fences or limits"),
        Job("guards", "test_guards.py"),
        *(Job(f"limits-{name}", f"test_paths.py -k {name}") for name in ("A100", "GeForce")),
        *(Job(f"{tool}-blas", "test_paths.py -k blas_under", tool, ours=False) for tool in TOOLS),
        *(
            Job(f"{tool}-{i}", f"test_paths.py -k kernels_under_a_sanitizer[{i}]", tool)
            for tool in TOOLS
            for i in parts
        ),
        Job("out-of-memory", "test_memory.py -k running_out"),
        Job("memcheck-planted", f"{fault}[overrun]", "memcheck", "Invalid __global__ write"),
        Job("initcheck-planted", f"{fault}[unwritten]", "initcheck", "Uninitialized __global__"),
        Job("leaks", "test_memory.py -k leak", alone=True),
    ]


def run(job, port, options):
    file, _, keywords = job.tests.partition(" -k ")
    command = [sys.executable, "-P", "-m", "pytest", FOLDER / file, "-k", keywords, "--require-gpu"]
    command += ["-vs", "--tb=short", "--durations=3", "-pno:cacheprovider", "-pno:xdist"]
    command += [f"--harness={options.harness}", f"--seed={options.seed}"]
    if job.tool:
        watch = ["--report-api-errors", "no"]  # XLA and cuBLAS make calls that are meant to fail.
        watch += ["--port", str(port)]
        watch += ["--kernel-name", "kns=halfops"] * job.ours
        watch += ["--check-api-memory-access", "no"] * (job.tool == "initcheck")
        watch += ["--show-backtrace", "device", "--print-limit", "10"]
        command = ["compute-sanitizer", "--tool", job.tool, *watch, *command]
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_ALLOCATOR": job.allocator,
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    if job.tool:  # Under racecheck, XLA's autotuner can fault on a plain `jnp.einsum`.
        environment["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    log, start = options.logs / f"{job.name}.log", time.monotonic()
    for _ in range(SANITIZER_ATTEMPTS if job.tool else 1):
        with log.open("w") as output:
            done = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        if done.returncode != -signal.SIGSEGV:
            break
        print(f"{job.name:<20}crashed", flush=True)
    text = log.read_text(errors="replace")
    if job.report:
        passed = job.report in text
    else:  # The status also shows whether the process left cleanly.
        passed = done.returncode == 0 and bool(not job.tool or re.search(CLEAN, text))
    verdict = "ok" if passed else f"FAILED with status {done.returncode}, see {log}"
    print(f"{job.name:<20}{time.monotonic() - start:4.0f} s  {verdict}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python tests/stress", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the jobs whose names start with these")
    parser.add_argument("--seed", type=int, default=0, help="for the random comparisons")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--logs", type=Path, default=Path("build/stress"), metavar="FOLDER")
    options = parser.parse_args()
    jobs = all_jobs()
    for name in options.names:
        if not any(job.name.startswith(name) for job in jobs):
            parser.error(f"no job is named {name}; use {', '.join(job.name for job in jobs)}")
    jobs = [job for job in jobs if job.name.startswith(tuple(options.names) or "")]

    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.processes) as pool:
        options.harness = harness.build(folder)
        # Sanitizers that start together can crash, probably when they share a range of ports.
        work = list(zip(jobs, itertools.count(FIRST_PORT, 16)))
        passed = list(pool.map(lambda x: run(*x, options), [x for x in work if not x[0].alone]))
        passed += [run(job, port, options) for job, port in work if job.alone]
    print(f"{sum(passed)} of {len(passed)} jobs passed")
    return int(not all(passed))


sys.exit(main())
