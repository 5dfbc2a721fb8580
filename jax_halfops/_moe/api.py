"""moe: checks its arguments, and finds how the matrices are arranged."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_halfops._core import arguments, dtypes
from jax_halfops._core.arguments import Implementation
from jax_halfops._experts.api import check_choices
from jax_halfops._moe import activations
from jax_halfops._moe.activations import Activation, Function
from jax_halfops._moe.layout import Arrangement, Experts, Operands, Projection, Spec
from jax_halfops._moe.primitive import whole_layer
from jax_halfops._quantized.matrices import Quantized, describe, operand

_OP = "moe"
MatricesLike = ArrayLike | Quantized
OneOrTwo = ArrayLike | tuple[ArrayLike, ArrayLike]


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike | None,
    w_in: MatricesLike | tuple[MatricesLike, MatricesLike],
    w_out: MatricesLike,
    *,
    activation: str | Function | tuple[Function, Function] = "silu",
    b_in: OneOrTwo | None = None,
    b_out: ArrayLike | None = None,
    interleaved: bool = False,
    transpose: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """A layer of experts. Each token gets the sum over its choices e of
    `weight * (activation(x @ w_in[e] + b_in[e]) @ w_out[e] + b_out[e])`.

    Args:
      x: the tokens, `[..., d]`. The layer computes in their dtype, with float32 sums.
      experts: each token's k choices, `[..., k]`. One outside `[0, g)` is dropped.
      weights: the router's, `[..., k]`, or None for ones.
      w_in: `[g, d, h]` for a layer with no gate; `[g, d, 2h]`, with the gate's half first; or a
        pair `(gate, up)` of `[g, d, h]`.
      w_out: `[g, h, d]`. It and those of `w_in` may each be `Quantized`, with `transpose`.
      activation: "silu", "gelu" (the tanh approximation), "gpt_oss", or an elementwise function f.
        A gated layer computes `f(gate) * up`, or `f(gate) * g(up)` for a pair of functions. They
        receive float32. The names, `jax.nn.silu` and `jax.nn.gelu` are fused, and so faster.
      b_in: arranged like `w_in`, without d.
      b_out: `[g, d]`.
      interleaved: whether the gate has the even columns of `w_in`, and not its first half.
      transpose: whether every matrix is `[g, outputs, inputs]`, as PyTorch stores it.
      implementation: "native" for our kernels, "xla" for plain XLA, or None for the better.

    Returns:
      An array with the shape, dtype and sharding of `x`.

    >>> x, experts = jnp.ones((2, 4)), jnp.array([[2, 0], [1, -1]])
    >>> weights = jnp.array([[0.25, 0.75], [0.5, 0.5]])
    >>> w_in, w_out = jnp.ones((3, 4, 2 * 8)), jnp.ones((3, 8, 4))
    >>> ho.moe(x, experts, weights, w_in, w_out, activation=jax.nn.relu).tolist()
    [[128.0, 128.0, 128.0, 128.0], [64.0, 64.0, 64.0, 64.0]]
    """
    x = arguments.array(_OP, "x", x)
    _check_floats("x", x)
    transpose = arguments.flag(_OP, "transpose", transpose)
    as_matrices = functools.partial(operand, flag="transpose", is_transposed=transpose)
    matrices = _one_or_two("w_in", w_in, as_matrices)
    biases = [None] * len(matrices) if b_in is None else _one_or_two("b_in", b_in)
    if len(biases) != len(matrices):
        wanted = "a pair (gate, up)" if len(matrices) == 2 else "one array"
        raise ValueError(f"{_OP}: b_in must be arranged like w_in, which is {wanted}")
    down = Projection(as_matrices(_OP, "w_out", w_out), _optional("b_out", b_out))
    layers = Experts(tuple(map(Projection, matrices, biases)), down)
    resolved = activations.resolve(activation)
    interleaved = arguments.flag(_OP, "interleaved", interleaved)
    choices, shares = _routing(x, experts, weights)
    arrangement = _arrangement(x, layers, resolved, interleaved, transpose)
    implementation = arguments.implementation(_OP, implementation, x.dtype)
    if implementation == "native" and layers.are_quantized and x.dtype == jnp.float32:
        raise TypeError(
            f"{_OP}: implementation='native' takes quantized matrices with float16 or bfloat16 "
            f"tokens, not {describe(x)}; cast them, or use implementation=None"
        )
    spec = Spec(
        arrangement,
        resolved.checked(down.matrices.shape[2 if transpose else 1]),
        transpose,
        jax.config.jax_default_matmul_precision,  # pyright: ignore[reportAttributeAccessIssue]
        implementation,
    )
    return (_jitted if resolved.is_named else _moe)(spec, choices, Operands(x, shares, layers))


def _optional(name: str, value: Any) -> jax.Array | None:
    return None if value is None else arguments.array(_OP, name, value)


def _one_or_two(name: str, value: Any, read: Callable[..., Any] = arguments.array) -> list[Any]:
    if not isinstance(value, tuple | list):
        return [read(_OP, name, value)]
    if len(value) != 2:
        raise ValueError(
            f"{_OP}: {name} must be one array or a pair (gate, up), got {len(value)} items; "
            "use jnp.stack for one array of all the experts"
        )
    return [read(_OP, name, each) for each in value]


def _check_floats(name: str, x: jax.Array) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize == 1:
        cure = (
            "pass quantized values with their scales, as ho.Quantized"
            if name.startswith("w_")
            else "cast it"
        )
        raise TypeError(
            f"{_OP}: {name} must be floats of 16 bits or more, got {describe(x)}; {cure}"
        )


def _routing(x: jax.Array, experts: Any, weights: Any) -> tuple[jax.Array, jax.Array | None]:
    choices = arguments.array(_OP, "experts", arguments.narrowed_on_host(experts))
    shares = _optional("weights", weights)
    if not jnp.issubdtype(choices.dtype, jnp.integer):
        is_swapped = shares is not None and jnp.issubdtype(shares.dtype, jnp.integer)
        cure = "pass the experts before their weights" if is_swapped else "cast them to int32"
        raise TypeError(f"{_OP}: experts must be integers, got {describe(choices)}; {cure}")
    check_choices(_OP, x, choices, 1)
    if shares is not None and not dtypes.holds(x.dtype, shares.dtype):
        raise TypeError(f"{_OP}: weights must be real numbers, got {describe(shares)}")
    if shares is not None and shares.shape != choices.shape:
        raise ValueError(
            f"{_OP}: weights is {describe(shares)}, but experts is {describe(choices)}; "
            "pass one weight for each choice"
        )
    return choices, shares


def _widths(projection: Projection, name: str, transpose: bool) -> tuple[Any, Any, Any]:
    """The experts, the inputs and the outputs."""
    matrices = projection.matrices
    if not isinstance(matrices, Quantized):
        _check_floats(f"w_{name}", matrices)
    if matrices.ndim != 3:
        raise ValueError(
            f"{_OP}: w_{name} must hold a matrix for each expert, got {describe(matrices)}; "
            "reshape it, or use lax.scan for a stack of layers"
        )
    count, rows, columns = matrices.shape
    return (count, columns, rows) if transpose else (count, rows, columns)


def _check_biases(name: str, projections: Sequence[Projection], shape: tuple[Any, Any]) -> None:
    for bias in (each.bias for each in projections if each.bias is not None):
        _check_floats(f"b_{name}", bias)
        if bias.shape != shape:
            raise ValueError(
                f"{_OP}: b_{name} is {describe(bias)}, but must be [{shape[0]},{shape[1]}]: a row "
                f"for each expert, arranged like the outputs of w_{name}"
            )


def _arrangement(
    x: jax.Array, experts: Experts, activation: Activation, interleaved: bool, transpose: bool
) -> Arrangement:
    d, is_pair = x.shape[-1], len(experts.up) == 2
    ups = [_widths(each, "in", transpose) for each in experts.up]
    count, hidden, outputs = _widths(experts.down, "out", transpose)
    described = " and ".join(describe(each.matrices) for each in experts.up)
    got = f"w_in is {described} and w_out is {describe(experts.down.matrices)}"
    if outputs != d or any(inputs != d for _, inputs, _ in ups):
        order = "[g,outputs,inputs]" if transpose else "[g,inputs,outputs]"
        cure = "quantize w.mT" if experts.are_quantized else f"pass transpose={not transpose}"
        raise ValueError(
            f"{_OP}: {got}, which as {order} do not take and give tokens of width {d}; if they are "
            f"stored the other way round, {cure}"
        )
    width = ups[0][2]
    fits = width == hidden or (width == 2 * hidden and not is_pair)
    if not fits or any(each != (count, d, width) for each in ups):
        raise ValueError(
            f"{_OP}: {got}, which fit no layer; for {count} experts of hidden width {hidden}, w_in "
            f"must have {count} matrices with {hidden} outputs, or {2 * hidden} for a gate and an "
            f"up projection, or be a pair with {hidden} each"
        )
    _check_biases("in", experts.up, (count, width))
    _check_biases("out", [experts.down], (count, d))
    has_gate = is_pair or width == 2 * hidden
    if interleaved and (is_pair or not has_gate):
        raise ValueError(
            f"{_OP}: interleaved=True needs one w_in with {2 * hidden} outputs, but {got}; "
            "leave it out"
        )
    if activation.on_up and not has_gate:
        raise ValueError(
            f"{_OP}: this activation needs a gate, but {got}, a layer with none; pass w_in with "
            f"{2 * hidden} outputs, or one function as the activation"
        )
    if not has_gate:
        return Arrangement.NO_GATE
    return (
        Arrangement.PAIR
        if is_pair
        else Arrangement.INTERLEAVED
        if interleaved
        else Arrangement.HALVES
    )


def _moe(spec: Spec, choices: jax.Array, given: Operands) -> jax.Array:
    if given.weights is not None:
        given = given._replace(weights=given.weights.astype(dtypes.widened(given.x.dtype)))
    return whole_layer(spec, arguments.as_int32(choices), given)


_jitted = jax.jit(_moe, static_argnums=0, inline=True)
