"""The cases of moe: whole expert layers of public models, with a SwiGLU and their routers."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from benchmarks.cases.experts import checker
from benchmarks.cases.ragged import SKEW_ALLOWANCE, normal
from benchmarks.harness.case import BARS_US, Case


class Row(NamedTuple):
    name: str
    work: str  # "moe train", "moe fwd" or "decode bf16".
    tokens: int
    d: int
    h: int
    experts: int
    k: int

    @property
    def is_decoding(self) -> bool:
        """Its matrices are transposed, as checkpoints store them."""
        return self.work.startswith("decode")

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the tokens, the router, both matrices and a cotangent."""
        tokens, d, h, g = self[2:6]
        return (tokens, d), (1, d, g), (g, d, 2 * h), (g, h, d), (tokens, d)


def rows() -> Iterator[Row]:
    pattern = r"(moe \w+|decode bf16) \w+ (\d+)x(\d+)x(\d+) g=(\d+) k=(\d+)"
    for name in BARS_US:
        if row := re.fullmatch(pattern, name):
            yield Row(name, row[1], *map(int, row.groups()[1:]))


def _gpt_oss(gate: jax.Array, up: jax.Array) -> jax.Array:
    clamped = jnp.minimum(gate, 7)
    return clamped * jax.nn.sigmoid(1.702 * clamped) * (jnp.clip(up, -7, 7) + 1)


_GATES = {
    "silu": lambda gate, up=1: jax.nn.silu(gate) * up,
    "gelu": lambda gate, up=1: jax.nn.gelu(gate) * up,
    "gpt_oss": _gpt_oss,
}


def _three_ops(
    x: Any,
    experts: Any,
    weights: Any,
    w_in: Any,
    w_out: Any,
    *,
    transpose: bool,
    activation: str = "silu",
    interleaved: bool = False,
    b_in: Any = None,
    b_out: Any = None,
) -> Any:
    rows, routing = ho.dispatch(x, experts, len(w_out))
    dot = functools.partial(ho.ragged_dot, group_sizes=routing.group_sizes, transpose_rhs=transpose)
    z = [dot(rows, w, bias=b_in) for w in jax.tree.leaves(w_in)]
    if z[0].shape[1] > w_out.shape[2 if transpose else 1]:
        z = [z[0][:, ::2], z[0][:, 1::2]] if interleaved else jnp.split(z[0], 2, -1)
    return ho.combine(dot(_GATES[activation](*z), w_out, bias=b_out), routing, weights)


def program(row: Row, experts_layer: Callable[..., Any] = ho.moe, **fixed: Any) -> Any:
    """A function of arrays with `row.shapes`, and then of both biases if there are any."""

    def layer(options: Any, x: Any, router: Any, w_in: Any, w_out: Any, *biases: Any) -> jax.Array:
        logits = (x @ router).astype(jnp.float32)
        scores, chosen = ho.top_k(logits if row.is_decoding else jax.nn.softmax(logits), row.k)
        weights = jax.nn.softmax(scores) if row.is_decoding else scores
        named = dict(zip(("b_in", "b_out"), biases, strict=False))
        return experts_layer(x, chosen, weights, w_in, w_out, **options, **named)

    def run(x: Any, router: Any, w_in: Any, w_out: Any, dy: Any, *biases: Any, **more: Any) -> Any:
        call = functools.partial(layer, {"transpose": row.is_decoding} | fixed | more)
        operands = x, router[0], w_in, w_out, *biases
        if row.work != "moe train":
            return call(*operands)
        y, pullback = jax.vjp(call, *operands)
        return y, pullback(dy)

    return run


def _inputs(row: Row, transpose: bool, key: jax.Array, layout: str = "") -> list[Any]:
    """Every layout is cut from the same draw, which is then compiled only once."""
    x, router, w_in, w_out, cotangent = normal(key, row.shapes)
    biases = [w_in[:, 0], w_out[:, 0]] if layout == "biases" else []
    if layout in ("a pair", "no gate"):
        gate, up = jnp.split(w_in, 2, -1)
        w_in = gate if layout == "no gate" else (gate, up)
    matrices = jax.tree.map(lambda w: w.mT if transpose else w, (w_in, w_out))
    return [x, router, *matrices, cotangent, *biases]


def _case(row: Row) -> Case:
    three_ops, matrix = program(row, _three_ops), 3 * row.d * row.h
    used = row.experts * (1 - (1 - row.k / row.experts) ** row.tokens)
    passes = 3 if row.work == "moe train" else 1
    return Case(
        row.name,
        functools.partial(_inputs, row, row.is_decoding),
        ours=program(row),
        check=checker(three_ops),  # experts.py's cases check that.
        traffic_bytes=int(2 * passes * used * matrix),
        peers={"three ops": three_ops},
        bar_us=BARS_US[row.name],
        flop=2 * passes * row.tokens * row.k * matrix,
        rotates_tokens=row.is_decoding,
    )


def _routed(row: Row, label: str, route: Callable[..., Any], share: int, factor: float) -> Case:
    """With other choices than the router's, and one of `share` equal parts of the experts."""
    held = row._replace(experts=row.experts // share)

    def by(experts_layer: Callable[..., Any]) -> Callable[..., Any]:
        return program(
            row, lambda x, chosen, *rest, **o: experts_layer(x, route(row, chosen), *rest, **o)
        )

    shapes = *row.shapes[:2], *held.shapes[2:]
    return dataclasses.replace(
        _case(row),
        name=f"{row.name}, {label}",
        inputs=lambda key: normal(key, shapes),
        ours=by(ho.moe),
        check=checker(by(_three_ops)),
        peers={"three ops": by(_three_ops)},
        bar_us=factor * BARS_US[row.name],
        varies=(label, row.name),
        **({"flop": 0, "traffic_bytes": 0} if share > 1 else {}),
    )


def _zipf(row: Row, chosen: jax.Array) -> jax.Array:
    """The router still runs, since its choices give the weights."""
    shares = 1 / np.arange(1, row.experts + 1)
    drawn = np.random.default_rng(0).choice(row.experts, chosen.shape, p=shares / shares.sum())
    return jnp.asarray(drawn, jnp.int32)


def _skews() -> Iterator[Case]:
    for row in (x for x in rows() if not x.is_decoding):
        yield _routed(row, "Zipf", _zipf, 1, SKEW_ALLOWANCE)
        yield _routed(row, "one expert", lambda _, chosen: 0 * chosen, 1, SKEW_ALLOWANCE)
        yield _routed(row, "one of eight devices", lambda _, chosen: chosen, 8, 0.5)


def variants(row: Row) -> Iterator[Case]:
    """Each is judged by the time of the row itself, which has halves, SiLU and no biases."""
    changes: dict[str, dict[str, Any]] = {
        "interleaved": {"interleaved": True},
        "a pair": {},
        "no gate": {},
        "the other transpose": {"transpose": not row.is_decoding},
        "gelu": {"activation": "gelu"},
        "gpt_oss": {"activation": "gpt_oss"},
        "biases": {},
    }
    for label, options in changes.items():
        transpose = options.get("transpose", row.is_decoding)
        yield Case(
            f"{row.name}, {label}",
            functools.partial(_inputs, row, transpose, layout=label),
            ours=program(row, **options),
            check=checker(program(row, _three_ops, **options)),
            traffic_bytes=0,
            peers={},
            rotates_tokens=row.is_decoding,
            varies=(label, row.name),
        )


def _variants_of_qwen() -> Iterator[Case]:
    for row in rows():
        if " qwen " in row.name and (not row.is_decoding or row.tokens in (1, 128)):
            yield from variants(row)


SUITES = {
    "moe": lambda: map(_case, rows()),
    "moe_skew": _skews,
    "moe_variants": _variants_of_qwen,
}
