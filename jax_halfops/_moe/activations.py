"""The activations of an expert layer. A gated one is `on_gate(gate) * on_up(up)`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

Function = Callable[[jax.Array], jax.Array]

_GPT_OSS_LIMIT, _GPT_OSS_SLOPE = 7.0, 1.702


class Activation(NamedTuple):
    on_gate: Function
    on_up: Function | None = None  # None leaves `up` as it is, and allows a layer with no gate.
    number: int | None = None  # Of those that the kernels know, as in csrc/moe/gate.h.
    holds_explicit: bool = False  # It closes over an array on Explicit axes: `shard_map` refuses.

    @property
    def is_named(self) -> bool:
        """Any other is traced only during the call, since what it closes over may change, or be
        differentiated."""
        return self.number is not None

    def checked(self, hidden: int) -> Self:
        if self.is_named:
            return self
        x = jax.ShapeDtypeStruct((2, hidden), jnp.float32)
        constants = jax.make_jaxpr(lambda x: self(x, x))(x).consts
        return self._replace(
            holds_explicit=any(jax.typeof(each).sharding.mesh.explicit_axes for each in constants)
        )

    def __call__(self, gate: jax.Array, up: jax.Array | None = None) -> jax.Array:
        result = _elementwise(self.on_gate, gate)
        if up is None:
            return result
        return result * (up if self.on_up is None else _elementwise(self.on_up, up))


def _elementwise(function: Function, x: jax.Array) -> jax.Array:
    y = function(x)
    if getattr(y, "shape", None) != x.shape:
        got = getattr(y, "shape", type(y).__name__)
        raise ValueError(
            f"moe: the activation must be elementwise, but it turned {x.shape} into {got}; for a "
            "gated layer, pass the function of the gate alone"
        )
    return y.astype(x.dtype)


def _gpt_oss_gate(gate: jax.Array) -> jax.Array:
    """As in PyTorch's clamp, a value at the limit keeps its whole gradient, and NaN stays NaN."""
    clamped = jnp.where(gate > _GPT_OSS_LIMIT, _GPT_OSS_LIMIT, gate)
    return clamped * jax.nn.sigmoid(_GPT_OSS_SLOPE * clamped)


def _gpt_oss_up(up: jax.Array) -> jax.Array:
    return jnp.where(abs(up) > _GPT_OSS_LIMIT, _GPT_OSS_LIMIT * jnp.sign(up), up) + 1


_NAMED = {
    "silu": Activation(jax.nn.silu, number=0),
    "gelu": Activation(jax.nn.gelu, number=1),
    "gpt_oss": Activation(_gpt_oss_gate, _gpt_oss_up, number=2),
}


def _of_one_array(function: Any) -> Function:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return function
    try:
        signature.bind(None)
    except TypeError:
        raise TypeError(
            f"moe: the activation must take one array, but it takes {signature}; pass f for "
            "f(gate) * up, or a pair (f, g) for f(gate) * g(up)"
        ) from None
    return function


def resolve(value: Any) -> Activation:
    if isinstance(value, str) and value in _NAMED:
        return _NAMED[value]
    if callable(value):
        named = (x for x in _NAMED.values() if x.on_gate is value)
        return next(named, None) or Activation(_of_one_array(value))
    if isinstance(value, tuple | list) and len(value) == 2 and all(map(callable, value)):
        return Activation(_of_one_array(value[0]), _of_one_array(value[1]))
    raise ValueError(
        f"moe: activation must be {', '.join(map(repr, _NAMED))}, an elementwise function, or a "
        f"pair of them for the gate and the up projection, got {value!r}"
    )
