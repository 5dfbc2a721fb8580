"""Our calls as one writes them without us, and the examples on top of those."""

import importlib.util
import sys
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

top_k = jax.lax.top_k
ragged_dot = jax.lax.ragged_dot


class Routing(NamedTuple):
    group_sizes: jax.Array
    places: jax.Array


def dispatch(x: jax.Array, experts: jax.Array, count: int) -> tuple[jax.Array, Routing]:
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=count)
    return x[order // experts.shape[1]], Routing(sizes, jnp.argsort(order).reshape(experts.shape))


def combine(rows: jax.Array, routing: Routing, weights: jax.Array | None = None) -> jax.Array:
    terms = rows[routing.places].astype(jnp.float32)
    return (terms if weights is None else terms * weights[..., None]).sum(1).astype(rows.dtype)


def moe(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    *,
    activation: str,
) -> jax.Array:
    """With no gate."""
    rows, routing = dispatch(x, experts, len(w_in))
    rows = getattr(jax.nn, activation)(ragged_dot(rows, w_in.astype(x.dtype), routing.group_sizes))
    return combine(ragged_dot(rows, w_out.astype(x.dtype), routing.group_sizes), routing, weights)


def fast_gelu(
    x: jax.Array, bias: jax.Array | None = None, *, approximate: bool = True
) -> jax.Array:
    return jax.nn.gelu(
        x if bias is None else x + jax.lax.broadcast_to_rank(bias, x.ndim), approximate
    )


def batched_dot(
    a: jax.Array, b: jax.Array, *, alpha: float = 1, transpose_b: bool = False
) -> jax.Array:
    product = a @ (b.mT if transpose_b else b)
    return product if alpha == 1 else alpha * product


def filter_logits(
    logits: jax.Array, top_k: Any = None, top_p: Any = None, min_p: Any = None
) -> Any:
    """The usual code, for options that are constants or columns."""
    x = logits.astype(jnp.float32)
    cutoff = x.max(-1, keepdims=True) + jnp.log(min_p) if min_p is not None else -jnp.inf
    if top_p is not None:
        best = jnp.sort(logits)[:, ::-1].astype(jnp.float32)
        if top_k is not None:
            last = jnp.broadcast_to((top_k - 1) % x.shape[1], (len(x), 1))
            best = jnp.where(best >= jnp.take_along_axis(best, last, 1), best, -jnp.inf)
        shares = jax.nn.softmax(best)
        is_kept = (jnp.cumsum(shares, -1) - shares < top_p) & (best > -jnp.inf)
        cutoff = jnp.maximum(cutoff, jnp.where(is_kept, best, jnp.inf).min(-1, keepdims=True))
    return jnp.where(x >= cutoff, logits, -jnp.inf)


def sample(key: jax.Array, logits: jax.Array, temperature: Any, **filters: Any) -> jax.Array:
    drawn = jax.random.categorical(key, filter_logits(logits / temperature, **filters))
    return jnp.where(temperature == 0, logits.argmax(-1), drawn)


def twin(example: ModuleType) -> ModuleType:
    """A second copy of an example, with its own jit caches, whose `ho` is this module."""
    spec = importlib.util.spec_from_file_location(f"stock_{example.__name__}", example.__file__)
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    copy.ho = sys.modules[__name__]
    return copy
