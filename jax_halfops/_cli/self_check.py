"""`python -m jax_halfops`: reports the setup, then checks and times each op beside stock JAX."""

import dataclasses
import logging
import platform
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.version import __version__ as jaxlib_version

import jax_halfops as ho
from jax_halfops._cli import wall_time
from jax_halfops._core import extension

_CHECKED = 2  # How many batch entries, at each end, NumPy recomputes in float64.


@dataclasses.dataclass(frozen=True)
class _Trial:
    name: str
    inputs: tuple[np.ndarray, ...]
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    # Takes our results for some batch entries, and the indices of those entries.
    is_right: Callable[[Any, np.ndarray], bool]


@np.errstate(over="ignore")
def _gelu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _trials(batch: int) -> Iterator[_Trial]:
    rng = np.random.default_rng(0)

    def normal(dtype: Any, *shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(dtype)

    logits = normal(jnp.bfloat16, batch, 128256)

    def top_k_is_right(results: Any, rows: np.ndarray) -> bool:
        indices = np.argsort(-logits[rows].astype(np.float64), kind="stable")[:, :50]
        values = np.take_along_axis(logits[rows], indices, -1)
        return np.array_equal(results[0], values) and np.array_equal(results[1], indices)

    yield _Trial(
        f"top_k        bfloat16[{batch},128256], k=50",
        (logits,),
        lambda x: ho.top_k(x, 50),
        lambda x: jax.lax.top_k(x, 50),
        top_k_is_right,
    )

    x, bias = normal(jnp.bfloat16, batch, 256, 3072), normal(jnp.bfloat16, 1, 1, 3072)

    def gelu_is_right(y: np.ndarray, rows: np.ndarray) -> bool:
        exact = _gelu(x[rows].astype(np.float64) + bias.astype(np.float64))
        return np.allclose(y.astype(np.float64), exact, rtol=2**-7, atol=1e-30)

    yield _Trial(
        f"fast_gelu    bfloat16[{batch},256,3072] + bias",
        (x, bias),
        ho.fast_gelu,
        lambda x, bias: jax.nn.gelu(x + bias),
        gelu_is_right,
    )

    a, b = normal(jnp.float16, 48 * batch, 197, 64), normal(jnp.float16, 48 * batch, 64, 197)

    def dot_is_right(d: np.ndarray, rows: np.ndarray) -> bool:
        exact = a[rows].astype(np.float64) @ b[rows].astype(np.float64)
        return np.allclose(d, exact, rtol=2**-10, atol=1e-4)

    yield _Trial(
        f"batched_dot  float16[{48 * batch},197,64] @ [64,197]",
        (a, b),
        lambda a, b: ho.batched_dot(a, b, accumulate=jnp.float32),
        jnp.matmul,
        dot_is_right,
    )

    tokens, w = normal(jnp.bfloat16, batch, 256, 256), normal(jnp.bfloat16, 256, 3072)

    def dense_is_right(y: np.ndarray, rows: np.ndarray) -> bool:
        product = tokens[rows].astype(np.float64) @ w.astype(np.float64)
        exact = _gelu(product + bias.astype(np.float64))
        # The product may be rounded before the bias is added.
        return np.allclose(y.astype(np.float64), exact, rtol=2**-6, atol=2**-5)

    yield _Trial(
        f"dense        bfloat16[{batch},256,256] @ [256,3072]",
        (tokens, w, bias),
        lambda x, w, bias: ho.dense(x, w, bias, activation="gelu"),
        lambda x, w, bias: jax.nn.gelu(x @ w + bias),
        dense_is_right,
    )

    yield _moe_trial(tokens, normal(x.dtype, 8, 256, 256), normal(x.dtype, 8, 128, 256), rng)
    yield _experts_trial(tokens, normal(jnp.bfloat16, 16, 256, 256) / 16, rng)
    yield _sample_trial(logits)


def _moe_trial(
    x: np.ndarray, w_in: np.ndarray, w_out: np.ndarray, rng: np.random.Generator
) -> _Trial:
    """A SwiGLU layer in which each token chooses two experts."""
    w_in, w_out = ((w / 16).astype(x.dtype) for w in (w_in, w_out))
    experts = rng.integers(len(w_in), size=(*x.shape[:-1], 2), dtype=np.int32)
    weights = rng.random(experts.shape, np.float32)

    def stock(
        x: jax.Array, experts: jax.Array, weights: jax.Array, w_in: jax.Array, w_out: jax.Array
    ) -> jax.Array:
        order = jnp.argsort(experts.ravel())
        sizes = jnp.bincount(experts.ravel(), length=len(w_in))
        rows = jax.lax.ragged_dot(x.reshape(-1, x.shape[-1])[order // 2], w_in, sizes)
        gate, up = jnp.split(rows, 2, -1)
        rows = jax.lax.ragged_dot(jax.nn.silu(gate) * up, w_out, sizes)
        terms = rows[jnp.argsort(order).reshape(experts.shape)].astype(weights.dtype)
        return (terms * weights[..., None]).sum(-2).astype(x.dtype)

    def is_right(y: np.ndarray, rows: np.ndarray) -> bool:
        gate, up = np.split(x[rows, None].astype(np.float64) @ w_in.astype(np.float64), 2, -1)
        outputs = (gate / (1 + np.exp(-gate)) * up) @ w_out.astype(np.float64)
        chosen = np.take_along_axis(outputs.swapaxes(1, 2), experts[rows, ..., None], 2)
        exact = (chosen * weights[rows, ..., None]).sum(2)
        errors = np.linalg.norm(y.astype(np.float64) - exact, axis=-1)
        return bool((errors <= 2**-6 * np.linalg.norm(exact, axis=-1)).all())

    name = f"moe          bfloat16[{len(x)},256,256], 2 of {len(w_in)}"
    return _Trial(name, (x, experts, weights, w_in, w_out), ho.moe, stock, is_right)


def _experts_trial(x: np.ndarray, w: np.ndarray, rng: np.random.Generator) -> _Trial:
    """dispatch, ragged_dot and combine, with one expert for each token."""
    w, experts = w.astype(x.dtype), rng.integers(len(w), size=(*x.shape[:-1], 1), dtype=np.int32)

    def ours(x: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
        rows, routing = ho.dispatch(x, experts, len(w))
        return ho.combine(ho.ragged_dot(rows, w, routing.group_sizes), routing)

    def stock(x: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
        order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(w))
        rows = jax.lax.ragged_dot(x.reshape(len(order), -1)[order], w, sizes)
        return rows[jnp.argsort(order)].reshape(x.shape)

    def is_right(y: np.ndarray, rows: np.ndarray) -> bool:
        products = x[rows, None].astype(np.float64) @ w.astype(np.float64)
        exact = np.take_along_axis(products, experts[rows, None], 1)[:, 0]
        return np.allclose(y.astype(np.float64), exact, rtol=2**-7, atol=1e-4)

    name = f"experts      bfloat16[{len(x)},256,256], {len(w)} experts"
    return _Trial(name, (x, w, experts), ours, stock, is_right)


def _sample_trial(logits: np.ndarray) -> _Trial:
    """Top-p with a small p, so that a token from outside the nucleus would show."""
    p, key = 0.05, np.zeros(2, np.uint32)

    def stock(key: jax.Array, logits: jax.Array) -> jax.Array:
        best = jnp.sort(logits)[:, ::-1]
        shares = jax.nn.softmax(best.astype(jnp.float32))
        kept = jnp.where(jnp.cumsum(shares, -1) - shares < p, best, jnp.inf)
        is_kept = logits >= kept.min(-1, keepdims=True)
        return jax.random.categorical(key, jnp.where(is_kept, logits, -jnp.inf))

    def is_right(tokens: np.ndarray, rows: np.ndarray) -> bool:
        masses = np.exp(logits[rows].astype(np.float64))
        drawn = np.take_along_axis(masses, tokens[:, None] % masses.shape[1], 1)
        return bool((masses.sum(1, where=masses > drawn) < p * masses.sum(1)).all())

    name = f"sample       bfloat16[{len(logits)},128256], top_p={p}"
    return _Trial(name, (key, logits), lambda *x: ho.sample(*x, top_p=p), stock, is_right)


class _OneLine(logging.Filter):
    """Shortens the traceback that JAX logs when its GPU plugin finds no GPU."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info:
            print(f"JAX could not start a GPU plugin: {record.exc_info[1]}")
        return not record.exc_info


def run() -> int:
    if logging.lastResort:
        logging.lastResort.addFilter(_OneLine())
    print(
        f"jax_halfops {ho.__version__}, jax {jax.__version__}, jaxlib {jaxlib_version}, "
        f"Python {platform.python_version()}"
    )
    device = jax.devices()[0]
    print(f"device: {device.device_kind} ({device})")
    obstacle = extension.obstacle(str(device).partition(":")[0])
    print(f"implementation: XLA, because {obstacle}" if obstacle else "implementation: native")
    if extension.BLAS_OBSTACLE and not obstacle:
        print(f"some products run through XLA, because {extension.BLAS_OBSTACLE}")

    on_gpu = device.platform == "gpu"
    print(f"\n{'wall time for each call, in microseconds':<48}{'result':<8}{'ours':>10}{'JAX':>10}")
    wrong = 0
    for trial in _trials(batch=64 if on_gpu else 4):
        inputs, ours = jax.device_put(trial.inputs), jax.jit(trial.ours)
        rows = np.arange(-_CHECKED, _CHECKED)
        right = trial.is_right(
            jax.tree.map(lambda y, rows=rows: np.asarray(y)[rows], ours(*inputs)), rows
        )
        wrong += not right
        times = [wall_time.microseconds(each, inputs) for each in (ours, jax.jit(trial.stock))]
        verdict = "ok" if right else "WRONG"
        print(f"{trial.name:<48}{verdict:<8}{times[0]:>10.0f}{times[1]:>10.0f}", flush=True)
    return int(wrong > 0)
