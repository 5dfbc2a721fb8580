"""`Quantized`, the pytree that holds a checkpoint's arrays."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_halfops._core import arguments, sharding
from jax_halfops._quantized import blocks, checks, formats
from jax_halfops._quantized.blocks import WHOLE, Block, Blocking
from jax_halfops._quantized.formats import Format

_OP = "Quantized"
ARRAYS = "values", "scales", "zeros"


class Encoding(NamedTuple):
    """The static part of a `Quantized`."""

    format: Format
    outputs: Blocking
    inputs: Blocking

    def holding(self, values: Any, scales: Any = None, zeros: Any = None) -> "Quantized":
        """Checks nothing. Inside the package, a plain int8 or fp8 array has no scales."""
        matrices = object.__new__(Quantized)
        matrices.__dict__.update(values=values, scales=scales, zeros=zeros, _encoding=self)
        return matrices


def _held(who: str, values: Any, scales: Any, zeros: Any) -> tuple[Any, Any, Any]:
    """NumPy's arrays stay on the host, from where they can go straight to their shards."""

    def each(name: str, value: Any) -> Any:
        is_kept = isinstance(value, np.ndarray | jax.ShapeDtypeStruct)
        return value if is_kept else arguments.array(who, name, value)

    zeros = None if zeros is None else each("zeros", zeros)
    return each("values", values), each("scales", scales), zeros


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """Matrices `[..., outputs, inputs]` in 4 or 8 bits, as a checkpoint stores them.

    It is a pytree of its arrays. `moe` and `ragged_dot` take it in place of matrices.

    Args:
      values: `float8_e4m3fn` for "fp8", and `int8` for "int8". "mxfp4" and "int4" are packed along
        the inputs into uint8 or int32, the lowest nibble first. Their inputs are a multiple of 32,
        and may be split as `[..., outputs, inputs / 32, 16]`.
      scales: one for each block, with the rank of the matrices. Along each side a block is the
        whole side or a power of two, and the last may be short. They are floats, except that
        "mxfp4" has an exponent byte for each 32 inputs.
      format: "mxfp4", "int4", "fp8" or "int8".
      zeros: for "int4", integers from -128 to 128, shaped like `scales`; by default 8. A weight is
        `(code - zero) * scale`.

    >>> q = ho.Quantized(jnp.int8([[1, 2], [3, 4]]), jnp.array([[0.5], [10.0]]), "int8")
    >>> q.dequantize("float32").tolist()
    [[0.5, 1.0], [30.0, 40.0]]
    """

    values: jax.Array
    scales: jax.Array
    zeros: jax.Array | None
    _encoding: Encoding

    def __init__(
        self, values: ArrayLike, scales: ArrayLike, format: Format, zeros: ArrayLike | None = None
    ) -> None:
        format = formats.named(_OP, format)
        arrays = _held(_OP, values, scales, zeros)
        checks.dtypes(_OP, format, *arrays)
        sides = checks.blockings(_OP, format, checks.shapes(_OP, format, *arrays), arrays[1])
        checks.zero_points(_OP, arrays[2])
        self.__dict__.update(zip(ARRAYS, arrays, strict=True), _encoding=Encoding(format, *sides))

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"{_OP}: cannot set {name}; make a new one")

    def __repr__(self) -> str:
        def shown(x: Any) -> str:
            return arguments.describe(x) if hasattr(x, "dtype") else repr(x)

        values, scales, zeros = (f"{name}={shown(getattr(self, name))}" for name in ARRAYS)
        return f"{_OP}({values}, {scales}, format={self.format!r}, {zeros})"

    @property
    def format(self) -> Format:
        return self._encoding.format

    @property
    def ndim(self) -> int:
        return (self.values if self.scales is None else self.scales).ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        """`[..., outputs, inputs]`."""
        return checks.shape(self.format, self.values, self.ndim)

    @property
    def block(self) -> Block:
        """How many `outputs` and `inputs` share a scale."""
        (_, along_outputs, along_inputs), (*_, outputs, inputs) = self._encoding, self.shape
        return Block(along_outputs.size or max(outputs, 1), along_inputs.size or max(inputs, 1))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The matrices as one array. They are scaled in float32, and then cast."""
        wanted = arguments.dtype("dequantize", "dtype", dtype)
        if not jnp.issubdtype(wanted, jnp.floating):
            raise TypeError(f"dequantize: dtype must be a float type, got {wanted}")
        return _dequantize(checked("dequantize", self), wanted)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Encoding]:
        return [(jax.tree_util.GetAttrKey(x), getattr(self, x)) for x in ARRAYS], self._encoding

    def tree_flatten(self) -> tuple[list[Any], Encoding]:
        return [getattr(self, x) for x in ARRAYS], self._encoding

    @classmethod
    def tree_unflatten(cls, encoding: Encoding, arrays: Iterable[Any]) -> "Quantized":
        return encoding.holding(*arrays)


Matrices = jax.Array | Quantized


def encoding_of(matrices: Quantized) -> Encoding:
    return matrices.tree_flatten()[1]


def unscaled(values: jax.Array) -> Quantized:
    """A plain int8 or float8_e4m3fn array."""
    return Encoding("int8" if values.dtype == jnp.int8 else "fp8", WHOLE, WHOLE).holding(values)


def describe(x: Any) -> str:
    """Matrices of either kind, as messages show them: `mxfp4[32,5760,2880]`."""
    if not isinstance(x, Quantized) or x.scales is None:
        return arguments.describe(jax.tree.leaves(x)[0])
    return f"{x.format}[{','.join(map(str, x.shape))}]"


def checked(who: str, given: Quantized) -> Quantized:
    """With JAX arrays, which a transformation may have changed since the constructor saw them."""
    leaves, encoding = given.tree_flatten()
    values, scales, zeros = _held(who, *leaves)
    checks.dtypes(who, given.format, values, scales, zeros)
    shape = checks.shapes(who, given.format, values, scales, zeros)
    checks.unchanged(who, encoding[1:], shape, scales)
    held = encoding.holding(values, scales, zeros)
    return jax.tree.map(functools.partial(arguments.array, who, "each array"), held)


def _unwrapped(value: Any) -> Any:
    """A Flax variable stands for the array that it holds, and so for a `Quantized` too."""
    if isinstance(value, jax.Array) or not hasattr(value, "__jax_array__"):
        return value
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Quantized))
    return leaves[0] if len(leaves) == 1 and isinstance(leaves[0], Quantized) else value


def operand(op: str, name: str, value: Any, flag: str, is_transposed: bool) -> Matrices:
    """An op's matrices of either kind. `flag` names its argument for `[g, outputs, inputs]`."""
    if not isinstance(value := _unwrapped(value), Quantized):
        return arguments.array(op, name, value)
    matrices = checked(f"{op}: {name}", value)
    if not is_transposed:
        raise ValueError(
            f"{op}: {name} is {describe(matrices)}, and quantized matrices are always "
            f"[g,outputs,inputs]; pass {flag}=True, and if w is [g,inputs,outputs], quantize w.mT"
        )
    return matrices


def decoded(matrices: Quantized) -> jax.Array:
    """The weights before their scales, in float32."""
    values, zeros, shape = matrices.values, matrices.zeros, matrices.shape
    words = values.reshape(
        *shape[:-1], shape[-1] // formats.per_word(matrices.format, values.dtype)
    )
    zeros = None if zeros is None else blocks.spread(zeros, matrices.block, shape)
    return formats.decode(matrices.format, words, zeros)


def unpacked(matrices: Quantized, dtype: np.dtype) -> jax.Array:
    weights = decoded(matrices)
    if matrices.scales is not None:
        factors = formats.factors(matrices.format, matrices.scales)
        weights *= blocks.spread(factors, matrices.block, weights.shape)
    return weights.astype(dtype)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _dequantize(matrices: Quantized, dtype: np.dtype) -> jax.Array:
    leaves, tree = jax.tree.flatten(matrices)
    avals = [x for x in map(jax.typeof, leaves) if sharding.is_sharded(x)]
    if not avals:
        return unpacked(matrices, dtype)
    spec = jax.P(*sharding.partitions(jax.typeof(matrices.values).sharding.spec)[: matrices.ndim])
    like_values = avals[0].sharding.update(spec=spec)
    return sharding.left_to_xla(lambda *x: unpacked(tree.unflatten(x), dtype), like_values, *leaves)


def _deserialized(data: bytes) -> Encoding:
    format, outputs, inputs = json.loads(data)
    return Encoding(format, Blocking(*outputs), Blocking(*inputs))


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_halfops.Quantized",
    serialize_auxdata=lambda encoding: json.dumps(encoding).encode(),
    deserialize_auxdata=_deserialized,
)
