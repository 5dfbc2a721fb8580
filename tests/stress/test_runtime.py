"""The ways in which XLA may run our calls all give the bits of a plain call."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax

from stress import cases

pytestmark = pytest.mark.native

CASES = cases.one_of_each()
GRAPHS = {"xla_gpu_graph_min_graph_size": 1}
THREADS = 8


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


def serial(case, seed):
    """Inputs, and their results, which the oracle accepts."""
    inputs = case.draw(np.random.default_rng(seed))
    results = jax.device_get(case.jitted(*inputs))
    case.check(results, *inputs)
    return inputs, results


def assert_same_bits(actual, wanted):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert np.asarray(x).tobytes() == y.tobytes()


@pytest.mark.parametrize("options", [cases.NO_GRAPHS, GRAPHS], ids=["launches", "graphs"])
def test_eight_threads_give_the_serial_results(options):
    functions = [jax.jit(case.function, compiler_options=options) for case in CASES]
    work = [[serial(case, thread) for case in CASES] for thread in range(THREADS)]
    start = threading.Barrier(THREADS)

    def run(thread):
        order = np.random.default_rng(thread).permutation(10 * len(CASES)) % len(CASES)
        start.wait()
        results = [functions[i](*work[thread][i][0]) for i in order]
        for i, each in zip(order, results, strict=True):
            assert_same_bits(each, work[thread][i][1])

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run, range(THREADS)))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_changing_inputs(case, harness):
    runs = [serial(case, seed) for seed in range(12)]
    graph = jax.jit(case.function, compiler_options=GRAPHS)
    calls, captures = harness.variable("calls"), harness.variable("captures")
    counts = []
    for inputs, wanted in runs:
        calls.value = captures.value = 0
        assert_same_bits(graph(*inputs), wanted)
        counts.append((calls.value, captures.value))
    # XLA may warm up with plain calls, and captures again when the buffers move. A run in which it
    # called no handler at all was a replay.
    assert any(captured for _, captured in counts), counts
    assert not any(called for called, _ in counts[2:]), counts
    assert (0, 0) in counts, counts


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_inputs_may_be_donated(case):
    inputs, wanted = serial(case, 0)
    # Each input has a result of its shape, so XLA takes every donation.
    donating = jax.jit(lambda xs: (case.function(*xs), jax.tree.map(lax.neg, xs)), donate_argnums=0)
    given = jax.tree.map(jax.numpy.array, inputs)
    assert_same_bits(donating(given)[0], wanted)
    assert all(x.is_deleted() for x in jax.tree.leaves(given))
    # Here a result of ours takes the place of an input, where their shapes allow.
    assert_same_bits(jax.jit(lambda xs: case.function(*xs), donate_argnums=0)(inputs), wanted)


def test_slices_may_start_at_odd_addresses(case):
    inputs, _ = serial(case, 0)

    @jax.jit
    def on_slices(longer):
        return case.function(*jax.tree.map(lambda x, y: x[1:].reshape(y.shape), longer, inputs))

    longer = jax.tree.map(lambda x: np.concatenate([np.ones(1, x.dtype), x.ravel()]), inputs)
    case.check(jax.device_get(on_slices(longer)), *inputs)


LEAVES_WORK_QUEUED = """
import jax.numpy as jnp, jax_halfops as ho
x = jnp.ones((4096, 4096), jnp.float16)
for _ in range(100):
    x = ho.fast_gelu(ho.batched_dot(x, x, implementation="native"), implementation="native")
    best = ho.top_k(x, 50, implementation="native")
"""


@pytest.mark.gpu
def test_a_process_exits_cleanly_with_work_still_queued():
    command = [sys.executable, "-P", "-c", LEAVES_WORK_QUEUED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert not re.search("CUDA_ERROR|cuBLAS|Traceback|terminate|leaked", done.stderr), done.stderr
