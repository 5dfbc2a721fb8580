"""The cases of quantized experts: moe's `decode` layers, in 4 and 8 bits."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_halfops as ho
from benchmarks.harness.case import BARS_US, Case
from jax_halfops._moe import activations
from jax_halfops._moe.layout import Arrangement, Experts, Operands, Projection, Spec
from jax_halfops._moe.primitive import whole_layer
from jax_halfops._ragged.native import Kernel

_SCALES_ALLOWANCE = 1.1  # For zero points, or for groups of 32.
_CHECKED_TOKENS = 8
_ROOT_MEAN_SQUARES = {"bf16": 0.6, "fp8": 13, "int8": 74, "int4": 4.6, "mxfp4": 2.9}  # Of codes.


class Model(NamedTuple):
    name: str
    d: int
    h: int
    experts: int
    k: int


class Weights(NamedTuple):
    format: str  # Or "bf16".
    group: int | None = None  # The inputs to a block, as in `ho.quantize`.
    has_zeros: bool = False

    @property
    def bytes_each(self) -> float:
        """The scales of 8-bit formats are too few to count."""
        if self.format == "int4":
            return 0.5 + (2 + self.has_zeros) / self.group
        return {"bf16": 2, "mxfp4": 0.5 + 1 / 32}.get(self.format, 1)


class Row(NamedTuple):
    weights: Weights
    model: Model
    tokens: int

    def named(self, work: str = "decode") -> str:
        name, d, h, experts, k = self.model
        return f"{work} {self.weights.format} {name} {self.tokens}x{d}x{h} g={experts} k={k}"

    def having(self, **changes: Any) -> "Row":
        return self._replace(weights=self.weights._replace(**changes))


def rows() -> Iterator[Row]:
    pattern = r"decode (fp8|int4|mxfp4) (\w+) (\d+)x(\d+)x(\d+) g=(\d+) k=(\d+)"
    for name in BARS_US:
        if row := re.fullmatch(pattern, name):
            tokens, *sizes = map(int, row.groups()[2:])
            group = math.gcd(sizes[0], 128) if row[1] == "int4" else None
            yield Row(Weights(row[1], group), Model(row[2], *sizes), tokens)


def _random(key: jax.Array, weights: Weights, shape: tuple[int, int, int]) -> Any:
    """Random codes, at scales that keep the inputs' variance."""
    (format, group, has_zeros), keys = weights, jax.random.split(key, 3)
    scale = shape[2] ** -0.5 / _ROOT_MEAN_SQUARES[format]
    if format == "bf16":
        return jax.random.uniform(key, shape, jnp.bfloat16, -scale, scale)
    plain = jax.ShapeDtypeStruct(shape, jnp.float32)
    like = jax.eval_shape(functools.partial(ho.quantize, format=format, group=group), plain)
    values = jax.random.bits(keys[0], like.values.shape, jnp.uint8)
    if format == "fp8":
        values = values & 0x9F | 0x40  # From 2 to 30, of either sign.
    scales = scale * jax.random.uniform(keys[1], like.scales.shape, jnp.float32, 0.5, 1.5)
    if format == "mxfp4":
        scales = (jnp.round(jnp.log2(scales)) + 127).astype(jnp.uint8)
    zeros = jax.random.randint(keys[2], scales.shape, 6, 10, jnp.uint8) if has_zeros else None
    scales = scales.astype(jnp.bfloat16) if format == "int4" else scales
    return ho.Quantized(values.view(like.values.dtype), scales, format, zeros)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_layer(key: jax.Array, weights: Weights, model: Model) -> tuple[Any, ...]:
    (_, d, h, count, _), keys = model, jax.random.split(key, 3)
    router = jax.random.normal(keys[0], (d, count), jnp.bfloat16) * d**-0.5
    w_in = _random(keys[1], weights, (count, 2 * h, d))
    return router, w_in, _random(keys[2], weights, (count, d, h))


@functools.lru_cache(maxsize=6)
def _layer_arrays(weights: Weights, model: Model) -> tuple[Any, ...]:
    """The router and both matrices, which all sets of tokens share."""
    return _random_layer(jax.random.key(0), weights, model)


def _inputs(row: Row, key: jax.Array) -> list[Any]:
    x = jax.random.normal(key, (row.tokens, row.model.d), jnp.bfloat16)
    return [x, *_layer_arrays(row.weights, row.model)]


def _matrix(matrices: Any, expert: jax.Array) -> jax.Array:
    one = jax.tree.map(lambda x: x[expert], matrices)
    return one.dequantize() if isinstance(one, ho.Quantized) else one.astype(jnp.float32)


def _one_token(x: jax.Array, chosen: jax.Array, shares: jax.Array, *matrices: Any) -> jax.Array:
    """In float32, and with no matrix product, since XLA would spend its time tuning those."""

    def expert(e: jax.Array) -> jax.Array:
        w_in, w_out = (_matrix(each, e) for each in matrices)
        gate, up = jnp.split((w_in * x[None]).sum(1), 2)
        return (w_out * (jax.nn.silu(gate) * up)[None]).sum(1)

    return (shares[:, None] * lax.map(expert, chosen)).sum(0)


@functools.partial(jax.jit, static_argnums=0)
def _expected(is_gradient: bool, tokens: Any, *matrices: Any) -> jax.Array:
    def of(token: Any) -> jax.Array:
        x, *routing = token
        y, pullback = jax.vjp(lambda x: _one_token(x, *routing, *matrices), x.astype(jnp.float32))
        return pullback(x.astype(jnp.float32))[0] if is_gradient else y

    return lax.map(of, tokens)


def _assert_close(result: Any, expected_of: Callable[[np.ndarray], Any]) -> None:
    """Only a few rows are computed again, so that all token counts share one compilation."""
    result = np.asarray(result, np.float32)
    assert np.isfinite(result).all()
    some = np.linspace(0, len(result) - 1, _CHECKED_TOKENS).astype(int)
    expected = np.asarray(expected_of(some))
    errors = np.linalg.norm(result[some] - expected, axis=1) / np.linalg.norm(expected, axis=1)
    np.testing.assert_array_less(errors, 2**-6)


def _check(results: Any, x: jax.Array, _router: Any, *matrices: Any) -> None:
    (chosen, shares), *arrays = results
    tokens = jax.device_get([x, chosen, shares])
    for i, result in enumerate(arrays):
        _assert_close(
            result, lambda some, i=i: _expected(i == 1, [x[some] for x in tokens], *matrices)
        )


def _moe(x: Any, chosen: Any, shares: Any, w_in: Any, w_out: Any, implementation: Any) -> Any:
    return ho.moe(x, chosen, shares, w_in, w_out, transpose=True, implementation=implementation)


def _portable(x: Any, chosen: Any, shares: Any, w_in: Any, w_out: Any, implementation: Any) -> Any:
    spec = Spec(Arrangement.HALVES, activations.resolve("silu"), True, None, implementation)
    experts = Experts((Projection(w_in, None),), Projection(w_out, None))
    return whole_layer(spec._replace(kernel=Kernel.PIPELINED), chosen, Operands(x, shares, experts))


def _program(row: Row, layer: Callable[..., Any], trains: bool = False) -> Callable[..., Any]:
    """It returns its routing for the check. If it `trains`, the tokens are their own cotangent."""

    def run(x: Any, router: Any, *matrices: Any, implementation: Any) -> Any:
        scores, chosen = ho.top_k((x @ router).astype(jnp.float32), row.model.k)
        routing = chosen, jax.nn.softmax(scores)
        if not trains:
            return routing, layer(x, *routing, *matrices, implementation)
        y, pullback = jax.vjp(lambda x: layer(x, *routing, *matrices, implementation), x)
        return routing, y, *pullback(x)

    return run


def _case(row: Row) -> Case:
    _, d, h, count, k = row.model
    used = count * (1 - (1 - k / count) ** row.tokens)
    return Case(
        row.named(),
        functools.partial(_inputs, row),
        ours=_program(row, _moe),
        check=_check,
        traffic_bytes=int(used * 3 * d * h * row.weights.bytes_each),
        peers={},
        bar_us=BARS_US.get(row.named()),
        flop=2 * row.tokens * k * 3 * d * h,
        rotates_tokens=True,
    )


def _varied(row: Row, label: str, factor: float | None, other: Row, **fields: Any) -> Case:
    """`other` is timed, and its bar is `factor` times that of `row`."""
    name = other.named() + f", {label}" * (other.named() == row.named())
    bar_us = factor and round(factor * BARS_US[row.named()], 1)
    varies = label, row.named()
    return dataclasses.replace(_case(other), name=name, bar_us=bar_us, varies=varies, **fields)


def _training(row: Row) -> Case:
    """The layer's value, and the tokens' gradient."""
    case = _case(row)
    changes = {"ours": _program(row, _moe, trains=True), "flop": 2 * case.flop}
    return dataclasses.replace(case, name=row.named("train tokens"), bar_us=None, **changes)


@jax.jit
def _rows_by(rows: jax.Array, groups: jax.Array, matrices: Any) -> jax.Array:
    return lax.map(lambda x: (x[0][:, None] * _matrix(matrices, x[1])).sum(0), (rows, groups))


def _rows_gradient(row: Row) -> Case:
    """That of `ragged_dot` with `w_in` alone."""
    (_, d, h, count, k), case = row.model, _case(row)
    sizes = np.random.default_rng(0).multinomial(row.tokens * k, np.full(count, 1 / count))

    def inputs(key: jax.Array) -> list[Any]:
        cotangent = jax.random.normal(key, (row.tokens * k, 2 * h), jnp.bfloat16)
        return [cotangent, _layer_arrays(row.weights, row.model)[1], jnp.asarray(sizes, jnp.int32)]

    def run(cotangent: jax.Array, w_in: Any, sizes: jax.Array, **options: Any) -> jax.Array:
        call = functools.partial(ho.ragged_dot, transpose_rhs=True, **options)
        rows = jnp.zeros((len(cotangent), d), jnp.bfloat16)
        return jax.vjp(lambda rows: call(rows, w_in, sizes), rows)[1](cotangent)[0]

    def check(result: jax.Array, cotangent: jax.Array, w_in: Any, _: Any) -> None:
        groups, rows = np.repeat(np.arange(count, dtype=np.int32), sizes), np.asarray(cotangent)
        _assert_close(result, lambda i: _rows_by(rows[i].astype(np.float32), groups[i], w_in))

    bytes_, flop = (2 * x // 3 for x in (case.traffic_bytes, case.flop))
    return Case(row.named("rows' gradient"), inputs, run, check, bytes_, peers={}, flop=flop)


def _gradients() -> Iterator[Case]:
    largest = [x for x in rows() if x.tokens == 8192]
    chosen = [x for x in largest if x.model.name == "qwen" or x.weights.format == "mxfp4"]
    for make, label in (_rows_gradient, "rows' gradient"), (_training, "training the tokens"):
        plain = {x.model: make(x._replace(weights=Weights("bf16"))) for x in chosen}
        yield from plain.values()
        for row in chosen:
            varies = f"{label}, over bfloat16", plain[row.model].name
            yield dataclasses.replace(make(row), varies=varies)


def _variants() -> Iterator[Case]:
    qwen = [x for x in rows() if x.model.name == "qwen"]
    fp8, int4 = ([x for x in qwen if x.weights.format == name] for name in ("fp8", "int4"))
    yield from (_varied(x, "int8, over fp8", 1, x.having(format="int8")) for x in fp8)
    for label, change in ("zero points", {"has_zeros": True}), ("groups of 32", {"group": 32}):
        yield from (_varied(x, label, _SCALES_ALLOWANCE, x.having(**change)) for x in int4)
    for tokens in sorted({2**i for i in range(14)} - {x.tokens for x in int4}):
        yield _case(int4[0]._replace(tokens=tokens))
    yield from (_varied(x, "portable kernels", None, x, ours=_program(x, _portable)) for x in qwen)
    yield from _gradients()


SUITES = {"quantized": lambda: map(_case, rows()), "quantized_variants": _variants}
