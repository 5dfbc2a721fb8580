"""A training step of a twelfth of Qwen3-30B-A3B: that share of its layers and of its vocabulary.

The layers run under `scan` in bfloat16, on float32 master weights. The optimizer is SGD, because
one card would not hold Adam's state both before and after a step.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_halfops as ho
from benchmarks.cases import stock

Weights = dict[str, Any]
# From normed tokens, their router's logits, k, and both matrices.
ExpertLayer = Callable[[jax.Array, jax.Array, int, jax.Array, jax.Array], jax.Array]


class Model(NamedTuple):
    batch: int = 16
    tokens: int = 512
    layers: int = 4
    width: int = 2048
    hidden: int = 768
    heads: int = 32
    key_heads: int = 4
    head_width: int = 128
    vocabulary: int = 12_672
    experts: int = 128
    experts_per_token: int = 8


@functools.partial(jax.jit, static_argnums=0)
def inputs(model: Model) -> tuple[Any, ...]:
    """Random weights, a batch of text, and the factors of the weights and of their gradients."""
    d, h, g, head = model.width, model.hidden, model.experts, model.head_width
    keys = iter(jax.random.split(jax.random.key(0), 8))

    def matrices(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape) * shape[-2] ** -0.5

    shapes = {
        "qkv": (d, (model.heads + 2 * model.key_heads) * head),
        "out": (model.heads * head, d),
        "router": (d, g),
        "w_in": (g, d, 2 * h),
        "w_out": (g, h, d),
    }
    gains = {"norm 1": d, "norm 2": d, "query norm": head, "key norm": head}
    layers = {name: matrices(model.layers, *shape) for name, shape in shapes.items()}
    layers |= {name: jnp.ones((model.layers, size)) for name, size in gains.items()}
    weights = {
        # Large enough that tokens stay unlike each other, which keeps the experts' loads even.
        "word": 4 * jax.random.normal(next(keys), (model.vocabulary, d)),
        "norm": jnp.ones(d),
        "head": matrices(d, model.vocabulary),
        "layers": layers,
    }
    text = jax.random.randint(next(keys), (model.batch, model.tokens + 1), 0, model.vocabulary)
    return weights, text, jnp.float32([1 - 1e-5, -1e-3])


def for_gradients(weights: Weights, text: jax.Array, _factors: jax.Array) -> tuple[Any, ...]:
    """With these factors a step returns the gradients."""
    return weights, text, jnp.float32([0, 1])


@jax.jit
def some_of_the_experts(weights: Weights) -> list[jax.Array]:
    """A few columns of each matrix, since two whole results would not fit beside a step."""
    return [weights["layers"][name][..., :8] for name in ("w_in", "w_out")]


def _route(ops: ModuleType, logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    scores, chosen = ops.top_k(logits, k)
    return chosen, jax.nn.softmax(scores)


def _gated(z: jax.Array) -> jax.Array:
    gate, up = jnp.split(z, 2, -1)
    return jax.nn.silu(gate) * up


def fused(x: jax.Array, logits: jax.Array, k: int, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
    return ho.moe(x, *_route(ho, logits, k), w_in, w_out)


def three_ops(
    ops: ModuleType, x: jax.Array, logits: jax.Array, k: int, w_in: jax.Array, w_out: jax.Array
) -> jax.Array:
    chosen, shares = _route(ops, logits, k)
    rows, routing = ops.dispatch(x, chosen, len(w_in))
    hidden = _gated(ops.ragged_dot(rows, w_in, routing.group_sizes))
    return ops.combine(ops.ragged_dot(hidden, w_out, routing.group_sizes), routing, shares)


def padded_tiles(
    x: jax.Array, logits: jax.Array, k: int, w_in: jax.Array, w_out: jax.Array
) -> jax.Array:
    """Plain JAX that drops no token. `lax.ragged_dot` would not fit the card.

    Each expert's rows are padded to whole tiles, for batched products. Its first tile meets its
    matrices where they lie, and only the tiles that overflow need theirs gathered.
    """
    chosen, shares = _route(stock, logits, k)
    experts, count = chosen.ravel(), len(w_in)
    tile = -(-len(experts) // count)  # The mean load, so that at most `count` tiles overflow.
    sizes = jnp.bincount(experts, length=count)
    extra = jnp.maximum(sizes - 1, 0) // tile
    owners = jnp.repeat(jnp.arange(count), extra, total_repeat_length=count)
    ranks = jnp.argsort(jnp.argsort(experts)) - (jnp.cumsum(sizes) - sizes)[experts]
    overflow = count + (jnp.cumsum(extra) - extra)[experts] - 1
    places = jnp.where(ranks < tile, experts, overflow) * tile + ranks
    sources = jnp.full(2 * count * tile, len(x)).at[places].set(jnp.arange(len(experts)) // k)
    first, rest = x.at[sources].get(mode="fill", fill_value=0).reshape(2, count, tile, -1)
    # The backward pass gathers the matrices again, rather than keep a copy for each tile.
    product = jax.checkpoint(lambda rows, w: rows @ w[owners], prevent_cse=False)
    rows = jnp.stack([_gated(first @ w_in) @ w_out, product(_gated(product(rest, w_in)), w_out)])
    routing = stock.Routing(sizes, places.reshape(chosen.shape))
    return stock.combine(rows.reshape(len(sources), -1), routing, shares)


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide, gain = x.astype(jnp.float32), lax.broadcast_to_rank(gain.astype(jnp.float32), x.ndim)
    return (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


def _rotated(x: jax.Array) -> jax.Array:
    _, tokens, _, width = x.shape
    angles = jnp.outer(jnp.arange(float(tokens)), 1e6 ** -(jnp.arange(0.0, width, 2) / width))
    cos, sin = (f(angles)[None, :, None].astype(x.dtype) for f in (jnp.cos, jnp.sin))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _layer(model: Model, experts: ExpertLayer, x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
    heads = (_norm(x, w["norm 1"]) @ w["qkv"]).reshape(*x.shape[:2], -1, model.head_width)
    q, k, v = jnp.split(heads, [model.heads, model.heads + model.key_heads], 2)
    q, k = _rotated(_norm(q, w["query norm"])), _rotated(_norm(k, w["key norm"]))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*x.shape[:2], -1) @ w["out"]
    normed = _norm(x, w["norm 2"]).reshape(-1, model.width)
    logits = jnp.matmul(normed, w["router"], preferred_element_type=jnp.float32)
    y = experts(normed, logits, model.experts_per_token, w["w_in"], w["w_out"])
    return x + y.reshape(x.shape), None


def train_step(
    model: Model, experts: ExpertLayer, weights: Weights, text: jax.Array, factors: jax.Array
) -> Weights:
    def loss(weights: Weights) -> jax.Array:
        x = weights["word"][text[:, :-1]].astype(jnp.bfloat16)
        w = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
        x, _ = lax.scan(functools.partial(_layer, model, experts), x, w["layers"])
        logits = (_norm(x, w["norm"]) @ w["head"]).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), text[:, 1:, None], -1).mean()

    gradients = jax.grad(loss)(weights)
    return jax.tree.map(lambda w, g: factors[0] * w + factors[1] * g, weights, gradients)
