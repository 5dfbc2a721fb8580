"""Runs one product for the gemm command, times it, and compares it with float64 on the CPU."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_halfops._arguments import Implementation
from jax_halfops._dot import batched_dot
from jax_halfops._wall_time import microseconds

# The most products, rows and columns that NumPy repeats.
_SAMPLES = (8, 128, 128)


class Trial(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    dtype: str
    accumulate: str
    result: str
    transposes: str  # N or T, for a and for b.
    alpha: float
    beta: float
    implementation: Implementation

    def inputs(self) -> list[jax.Array]:
        sides = [(self.m, self.k), (self.k, self.n)]
        shapes = [x[::-1] if t == "T" else x for x, t in zip(sides, self.transposes, strict=True)]
        kinds = [(shape, self.dtype) for shape in shapes]
        kinds += [((self.m, self.n), self.result)] * (self.beta != 0)
        return [
            jax.random.normal(jax.random.key(seed), (self.batch, *shape)).astype(dtype)
            for seed, (shape, dtype) in enumerate(kinds)
        ]

    def oriented(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        return [x.mT if t == "T" else x for x, t in zip((a, b), self.transposes, strict=True)]

    def ours(self, *inputs: jax.Array) -> jax.Array:
        return batched_dot(
            *inputs,
            alpha=self.alpha,
            beta=self.beta,
            transpose_a=self.transposes[0] == "T",
            transpose_b=self.transposes[1] == "T",
            accumulate=self.accumulate,
            preferred_element_type=self.result,
            implementation=self.implementation,
        )

    def matmul(self, a: jax.Array, b: jax.Array, *c: jax.Array) -> jax.Array:
        product = jnp.matmul(*self.oriented(a, b), preferred_element_type=self.result)
        return sum((self.beta * x for x in c), start=self.alpha * product)


@functools.partial(jax.jit, static_argnums=0)
def _sample(trial: Trial, results: list[jax.Array], a: Any, b: Any, *c: Any) -> list[jax.Array]:
    """Evenly spread parts of a, b, the results and c, which include the ends of every axis."""
    batch, rows, columns = (
        np.unique(np.linspace(0, size - 1, most).astype(int))
        for size, most in zip((trial.batch, trial.m, trial.n), _SAMPLES, strict=True)
    )
    a, b = trial.oriented(a, b)
    parts = [x[np.ix_(batch, rows, columns)] for x in (*results, *c)]
    return [a[np.ix_(batch, rows)], b.mT[np.ix_(batch, columns)].mT, *parts]


def _tolerance(trial: Trial, spread: np.ndarray, exact: np.ndarray, addend: Any) -> np.ndarray:
    """What rounding can explain. `spread` is the root of the sum of each entry's squared terms."""
    result = jnp.finfo(trial.result)
    if trial.accumulate == "float16":
        of_sums = 2**-9 * (2 + trial.k**0.5) * spread + 2**-9 * abs(addend)
    else:
        # Tensor cores truncate their sums, and round float32 operands to 11 bits.
        relative = 2**-24 * (32 + trial.k / 2) + 2**-7 * (trial.dtype == "float32")
        of_sums = relative * spread + 2**-22 * abs(addend)
    return of_sums + float(result.eps) / 2 * np.maximum(abs(exact), float(result.tiny))


def measure(trial: Trial) -> dict[str, Any]:
    inputs = trial.inputs()
    lowered = jax.jit(trial.ours).lower(*inputs)
    path = re.search(r"batched_dot_path_(\w+)", lowered.as_text(debug_info=True))
    calls = {"ours": lowered.compile(), "matmul": jax.jit(trial.matmul)}
    parts = _sample(trial, [call(*inputs) for call in calls.values()], *inputs)
    a, b, ours, stock, *c = (np.asarray(x).astype(np.float64) for x in parts)

    addend = trial.beta * c[0] if c else 0
    exact = trial.alpha * (a @ b) + addend
    spread = abs(trial.alpha) * np.sqrt(a**2 @ b**2)
    largest = float(jnp.finfo(trial.result).max)
    error = abs(np.clip(ours, -largest, largest) - np.clip(exact, -largest, largest))
    report: dict[str, Any] = {
        "path": path[1] if path else "xla",
        "right": bool(np.all(error <= _tolerance(trial, spread, exact, addend))),
    }
    for (name, call), values in zip(calls.items(), (ours, stock), strict=True):
        us = microseconds(call, inputs)
        report[name] = {
            "us": us,
            "tflops": 2e-6 * trial.batch * trial.m * trial.n * trial.k / us,
            "error": float(np.linalg.norm(values - exact) / (np.linalg.norm(exact) or 1)),
        }
    return report
