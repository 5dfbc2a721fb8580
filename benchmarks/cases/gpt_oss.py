"""Decoding with gpt-oss-120b's shapes: random experts in MXFP4, and the rest in bfloat16.

Each layer has arrays of its own, as in a server, so that no version slices weights out of a stack.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_halfops as ho

Weights = dict[str, Any]
# From normed tokens, their router's logits, k and a layer's weights.
ExpertLayer = Callable[[jax.Array, jax.Array, int, Weights], jax.Array]

_ROOT_MEAN_SQUARE = 2.9  # Of the 16 numbers of e2m1.
_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Model(NamedTuple):
    layers: int = 36
    width: int = 2880  # An expert's hidden width too.
    heads: int = 64
    key_heads: int = 8
    head_width: int = 64
    vocabulary: int = 201_088
    experts: int = 128
    experts_per_token: int = 4
    cache_lengths: tuple[int, int] = 128, 1024  # Every other layer has a sliding window.
    steps: int = 16


def _normal(key: jax.Array, scale: float, *shape: int) -> jax.Array:
    return (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16)


def _matrices(key: jax.Array, count: int, outputs: int, inputs: int) -> ho.Quantized:
    """In int32 words, which XLA unpacks with fewer loads than bytes."""
    words = jax.random.bits(key, (count, outputs, inputs // 8), jnp.uint32).view(jnp.int32)
    shape, scale = (count, outputs, inputs // 32), inputs**-0.5 / _ROOT_MEAN_SQUARE
    exponents = jnp.log2(scale) + jax.random.uniform(jax.random.fold_in(key, 1), shape)
    return ho.Quantized(words, (127 + exponents).astype(jnp.uint8), "mxfp4")


@functools.partial(jax.jit, static_argnums=0)
def _random_layer(model: Model, index: int) -> Weights:
    d, g, heads = model.width, model.experts, model.heads
    keys = iter(jax.random.split(jax.random.key(index), 9))
    projected = (heads + 2 * model.key_heads) * model.head_width
    return {
        "qkv": _normal(next(keys), d**-0.5, projected, d),
        "sinks": _normal(next(keys), 1, heads),
        "out": _normal(next(keys), d**-0.5 / 4, d, heads * model.head_width),
        "router": _normal(next(keys), d**-0.5, g, d),
        "router bias": 0.02 * jax.random.normal(next(keys), (g,)),
        "w_in": _matrices(next(keys), g, 2 * d, d),
        "b_in": _normal(next(keys), 0.1, g, 2 * d),
        "w_out": _matrices(next(keys), g, d, d),
        "b_out": _normal(next(keys), 0.1, g, d),
    }


def inputs(model: Model, batch: int) -> tuple[Weights, jax.Array]:
    """The weights, made on the device a layer at a time, and each sequence's first token."""
    table = jax.jit(_normal, static_argnums=(2, 3))
    weights = {
        "word": table(jax.random.key(100), 4.0, model.vocabulary, model.width),
        "head": table(jax.random.key(101), model.width**-0.5, model.vocabulary, model.width),
        "layers": [_random_layer(model, i) for i in range(model.layers)],
    }
    return weights, jnp.arange(batch)


def with_fixed_routes(weights: Weights, tokens: jax.Array) -> tuple[Weights, jax.Array]:
    """Only the routers' biases choose. Else rounding would change a choice, and all later ones."""
    layers = [w | {"router": jnp.zeros_like(w["router"])} for w in weights["layers"]]
    return weights | {"layers": layers}, tokens


def ours(x: jax.Array, logits: jax.Array, k: int, w: Weights) -> jax.Array:
    scores, chosen = ho.top_k(logits, k)
    options = {"activation": "gpt_oss", "interleaved": True, "transpose": True}
    arrays = {name: w[name] for name in ("w_in", "w_out", "b_in", "b_out")}
    return ho.moe(x, chosen, jax.nn.softmax(scores), **arrays, **options)


def _powers_of_two(exponents: jax.Array) -> jax.Array:
    return (exponents.astype(jnp.int32) << 23).view(jnp.float32)


def _by_einsum(x: jax.Array, words: jax.Array, exponents: jax.Array) -> jax.Array:
    """JAX's own 4-bit type, and a batched product."""
    numbers = lax.bitcast_convert_type(words, jnp.float4_e2m1fn).reshape(*exponents.shape, 32)
    matrices = numbers.astype(x.dtype) * _powers_of_two(exponents).astype(x.dtype)[..., None]
    return _dot("tkoi,tki->tko", matrices.reshape(*words.shape[:3], -1), x)


def _by_sums(x: jax.Array, words: jax.Array, exponents: jax.Array) -> jax.Array:
    """Shifts and a sum, which XLA fuses, so that the unpacked weights never reach memory."""
    # Each nibble's inputs are made contiguous first, or a thread's loads would be strided.
    planes = lax.optimization_barrier(x.reshape(*x.shape[:2], 1, -1, 8).transpose(4, 0, 1, 2, 3))
    terms = 0
    for i, plane in enumerate(planes):
        nibbles = words >> 4 * i
        # As a float16, this is the e2m1 number times 2^-14.
        halves = ((nibbles & 7) << 9 | (nibbles & 8) << 12).astype(jnp.uint16).view(jnp.float16)
        terms += halves.astype(jnp.float32) * plane.astype(jnp.float32)
    return 2.0**14 * (terms * jnp.repeat(_powers_of_two(exponents), 4, -1)).sum(-1)


def _gathered(
    product: Callable[..., jax.Array], x: jax.Array, logits: jax.Array, k: int, w: Weights
) -> jax.Array:
    scores, chosen = lax.top_k(logits, k)

    def linear(rows: jax.Array, q: ho.Quantized, bias: jax.Array) -> jax.Array:
        return product(rows, q.values[chosen], q.scales[chosen]) + bias[chosen].astype(jnp.float32)

    z = linear(jnp.repeat(x[:, None], k, 1), w["w_in"], w["b_in"])
    gate, up = jnp.minimum(z[..., ::2], 7), jnp.clip(z[..., 1::2], -7, 7)
    hidden = (gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)).astype(x.dtype)
    y = linear(hidden, w["w_out"], w["b_out"])
    return (jax.nn.softmax(scores)[..., None] * y).sum(1).astype(x.dtype)


STOCK: dict[str, ExpertLayer] = {
    "einsum": functools.partial(_gathered, _by_einsum),
    "fused sums": functools.partial(_gathered, _by_sums),
}


def _norm(x: jax.Array) -> jax.Array:
    """With no gain, which can be folded into the next matrix."""
    return (x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)).astype(jnp.bfloat16)


def _attention(
    model: Model, x: jax.Array, w: Weights, cache: Any, position: jax.Array
) -> tuple[jax.Array, Any]:
    """The cache holds keys and values, each `[batch, key head, position, width]`."""
    batch, length, width = len(x), cache[0].shape[2], model.head_width
    heads = _dot("bd,od->bo", x, w["qkv"]).reshape(batch, -1, width)
    turned, values = jnp.split(heads, [model.heads + model.key_heads], 1)
    angles = position.astype(jnp.float32) * 150_000 ** -(jnp.arange(0.0, width, 2) / width)
    (a, b), cos, sin = (
        jnp.split(turned, 2, -1),
        *(f(angles)[None, None] for f in (jnp.cos, jnp.sin)),
    )
    turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
    queries, keys = jnp.split(turned, [model.heads], 1)
    keys, values = (
        lax.dynamic_update_index_in_dim(old, new.astype(x.dtype), position % length, 2)
        for old, new in zip(cache, (keys, values), strict=True)
    )
    queries = queries.reshape(batch, model.key_heads, -1, width)
    scores = _dot("bhgw,bhpw->bhgp", queries, keys) * width**-0.5
    scores = jnp.where((jnp.arange(length) <= position)[None, None, None], scores, -jnp.inf)
    sinks = w["sinks"].astype(jnp.float32).reshape(1, model.key_heads, -1, 1)
    shares = jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, -1, keepdims=True), sinks))
    mixed = _dot("bhgp,bhpw->bhgw", shares.astype(x.dtype), values).astype(x.dtype)
    return _dot("bi,di->bd", mixed.reshape(batch, -1), w["out"]), (keys, values)


def decode(
    model: Model, experts: ExpertLayer, weights: Weights, tokens: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Greedy tokens `[steps, batch]`, and each step's first few logits."""

    @jax.jit  # So that it is traced once for each length of cache.
    def layer(x: jax.Array, w: Weights, cache: Any, position: jax.Array) -> tuple[jax.Array, Any]:
        mixed, cache = _attention(model, _norm(x), w, cache, position)
        x += mixed
        normed = _norm(x)
        logits = _dot("bd,gd->bg", normed, w["router"]) + w["router bias"][None]
        return x + experts(normed, logits, model.experts_per_token, w).astype(x.dtype), cache

    def step(state: Any, position: jax.Array) -> tuple[Any, Any]:
        tokens, caches = state[0], list(state[1])
        x = weights["word"][tokens].astype(jnp.float32)
        for i, w in enumerate(weights["layers"]):
            x, caches[i] = layer(x, w, caches[i], position)
        logits = _dot("bd,vd->bv", _norm(x), weights["head"])
        tokens = logits.argmax(-1)
        return (tokens, caches), (tokens, logits[:, :256])

    def empty(length: int) -> tuple[jax.Array, ...]:
        return (
            jnp.zeros((len(tokens), model.key_heads, length, model.head_width), "bfloat16"),
        ) * 2

    caches = [empty(model.cache_lengths[i % 2]) for i in range(model.layers)]
    return lax.scan(step, (tokens, caches), jnp.arange(model.steps))[1]
