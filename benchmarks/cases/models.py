"""Two transformers that train in bfloat16. `ops` is `jax_halfops`, or its stock counterpart."""

import itertools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

OPTIMIZER = optax.adamw(1e-4)
Weights = dict[str, Any]


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * scale[None, None]


def _heads(x: jax.Array, w: Weights, count: int) -> list[jax.Array]:
    """Queries, keys and values, each `[batch, tokens, heads, width]`."""
    return jnp.split((_norm(x, w["norm 1"]) @ w["qkv"]).reshape(*x.shape[:2], 3 * count, -1), 3, 2)


def _attention_shapes(width: int) -> dict[str, tuple[int, ...]]:
    norms = {"norm 1": (width,), "norm 2": (width,)}
    return norms | {"qkv": (width, 3 * width), "out": (width, width)}


class Encoder(NamedTuple):
    """ViT-Base, from patches to a class."""

    batch: int = 64
    tokens: int = 197
    layers: int = 12
    width: int = 768
    heads: int = 12
    classes: int = 1000

    def shapes(self) -> Weights:
        d = self.width
        layer = _attention_shapes(d) | {"up": (d, 4 * d), "bias": (4 * d,), "down": (4 * d, d)}
        ends = {"patch": (d, d), "place": (self.tokens, d), "norm": (d,), "head": (d, self.classes)}
        return ends | {"layers": [layer] * self.layers}

    def data(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        patches = jax.random.normal(key, (self.batch, self.tokens, self.width), jnp.bfloat16)
        return patches, jnp.arange(self.batch) % self.classes

    def logits(self, ops: ModuleType, weights: Weights, patches: jax.Array) -> jax.Array:
        x = patches @ weights["patch"] + weights["place"][None]
        for w in weights["layers"]:
            q, k, v = (each.swapaxes(1, 2) for each in _heads(x, w, self.heads))
            scores = ops.batched_dot(q, k, transpose_b=True, alpha=q.shape[-1] ** -0.5)
            mixed = ops.batched_dot(jax.nn.softmax(scores), v)
            x += mixed.swapaxes(1, 2).reshape(x.shape) @ w["out"]
            x += ops.fast_gelu(_norm(x, w["norm 2"]) @ w["up"], w["bias"]) @ w["down"]
        return _norm(x, weights["norm"])[:, 0] @ weights["head"]


class Mixture(NamedTuple):
    """A language model whose every layer has experts. Stock JAX's memory limits its size."""

    batch: int = 8
    tokens: int = 512
    layers: int = 4
    width: int = 1024
    heads: int = 16
    vocabulary: int = 32_000
    experts: int = 64
    experts_per_token: int = 8
    is_fused: bool = True  # Whether `moe` takes the place of the three ops.

    def shapes(self) -> Weights:
        d, g = self.width, self.experts
        layer = _attention_shapes(d) | {
            "router": (d, g),
            "up": (g, d, d // 2),
            "down": (g, d // 2, d),
        }
        ends = {"word": (self.vocabulary, d), "place": (self.tokens, d), "norm": (d,)}
        return ends | {"layers": [layer] * self.layers}

    def data(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        text = jax.random.randint(key, (self.batch, self.tokens + 1), 0, self.vocabulary)
        return text[:, :-1], text[:, 1:]

    def logits(self, ops: ModuleType, weights: Weights, text: jax.Array) -> jax.Array:
        x = weights["word"][text] + weights["place"][None]
        for w in weights["layers"]:
            mixed = jax.nn.dot_product_attention(*_heads(x, w, self.heads), is_causal=True)
            x += mixed.reshape(x.shape) @ w["out"]
            x += self._experts(ops, w, _norm(x, w["norm 2"]).reshape(-1, self.width)).reshape(
                x.shape
            )
        return _norm(x, weights["norm"]) @ weights["word"].T

    def _experts(self, ops: ModuleType, w: Weights, x: jax.Array) -> jax.Array:
        shares = jax.nn.softmax(jnp.matmul(x, w["router"], preferred_element_type=jnp.float32))
        shares, chosen = ops.top_k(shares, self.experts_per_token)
        if self.is_fused:
            return ops.moe(x, chosen, shares, w["up"], w["down"], activation="gelu")
        rows, routing = ops.dispatch(x, chosen, self.experts)
        rows = ops.fast_gelu(ops.ragged_dot(rows, w["up"], routing.group_sizes))
        return ops.combine(ops.ragged_dot(rows, w["down"], routing.group_sizes), routing, shares)


Model = Encoder | Mixture


def inputs(model: Model) -> tuple[Any, ...]:
    """Random float32 weights, the optimizer's state, and a batch with its labels."""
    keys = map(jax.random.key, itertools.count())

    def draw(shape: tuple[int, ...]) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape) + float(shape == (model.width,))

    weights = jax.tree.map(draw, model.shapes(), is_leaf=lambda x: isinstance(x, tuple))
    return weights, OPTIMIZER.init(weights), *model.data(next(keys))


def train_step(
    model: Model, ops: ModuleType, weights: Weights, state: Any, x: jax.Array, labels: jax.Array
) -> tuple[Weights, Any]:
    def loss(weights: Weights) -> jax.Array:
        logits = model.logits(ops, jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights), x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
        return losses.mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(weights), state, weights)
    return optax.apply_updates(weights, updates), state


def gradients(stepped: tuple[Weights, Any]) -> Weights:
    """After one step, Adam's first moments are a tenth of them."""
    return optax.tree.get(stepped[1], "mu")
