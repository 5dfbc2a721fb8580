"""How an op is divided among the devices of a mesh.

Explicit axes are part of an array's type. An op labels its dimensions as in `einsum`; `split` gives
each label its mesh axes, and the op then runs on the shards under `jax.shard_map`. Auto axes are
divided by XLA after lowering, so all that we know of them is how many devices they span.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

Axes = tuple[str, ...]
# One label for each dimension of an array. None marks a dimension that every device needs whole.
Dimensions = Sequence[Hashable | None]


class Labels(NamedTuple):
    operands: Sequence[Dimensions]
    results: Sequence[Dimensions]


def broadcasting(arrays: Sequence[Any], labels: Iterable[Iterable[Hashable]] = ()) -> list[Any]:
    """Labels for each array, by default its axes' numbers, with none where it is broadcast."""
    each = zip(arrays, labels or (range(x.ndim) for x in arrays), strict=False)
    sized = [list(zip(names, x.shape, strict=True)) for x, names in each]
    wide = {name for pairs in sized for name, size in pairs if size != 1}
    return [[None if size == 1 and name in wide else name for name, size in x] for x in sized]


class Split(NamedTuple):
    """The Explicit mesh axes over which each label of an op is sharded."""

    mesh: AbstractMesh
    labels: Labels
    axes: dict[Hashable, Axes]

    def spec(self, dimensions: Dimensions) -> jax.P:
        return jax.P(*map(self.axes.get, dimensions))

    def sharding(self, dimensions: Dimensions) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(dimensions))

    def summed(self, result: Dimensions) -> Axes:
        """The mesh axes over which a shard holds only a part of this result's sums."""
        return tuple(
            name for label, axes in self.axes.items() if label not in result for name in axes
        )

    def summable(self, x: jax.Array) -> jax.Array:
        """Beside Auto axes, XLA's CPU aborts on a sum across devices in bfloat16."""
        widens = x.dtype == jnp.bfloat16 and self.mesh.auto_axes + self.mesh.manual_axes
        return x.astype(jnp.float32) if widens else x

    def total(self, part: jax.Array, result: Dimensions) -> jax.Array:
        """Adds up the shards' parts."""
        total = lax.psum(wide := self.summable(part), self.summed(result))
        return total if wide is part else total.astype(part.dtype)

    def place(self, *operands: jax.Array) -> list[jax.Array]:
        """Moves those operands that are sharded otherwise. Even a `reshard` that moves nothing
        gives a new array, which `scan` would stack for its backward pass."""
        pairs = zip(operands, map(self.sharding, self.labels.operands), strict=True)
        return [x if jax.typeof(x).sharding == to else jax.reshard(x, to) for x, to in pairs]

    def run(self, function: Callable[..., list[jax.Array]], *operands: jax.Array) -> Any:
        """Calls `function` on each device's shards."""
        operands = tuple(self.place(*operands))
        if not self.axes:
            return function(*operands)
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=tuple(map(self.spec, self.labels.operands)),
            out_specs=list(map(self.spec, self.labels.results)),
            axis_names=set(self.mesh.explicit_axes),
        )(*operands)


def partitions(spec: jax.P) -> tuple[Any, ...]:
    """JAX 0.10.0 lacks the attribute, and later ones refuse to iterate an unreduced spec."""
    return tuple(getattr(spec, "partitions", spec))


def is_sharded(*avals: Any) -> bool:
    """Whether some Explicit axis appears in these types."""
    specs = (aval.sharding.spec for aval in avals)
    return any(any(partitions(spec)) or spec.unreduced or spec.reduced for spec in specs)


def split(labels: Labels, *avals: Any) -> Split:
    """Keeps as much of the operands' shardings as agrees.

    Where two labels want one mesh axis, it goes to the label that more operands shard that way,
    then to one that needs no sum across devices, then to that of the earlier operand.
    """
    wishes = collections.Counter(
        (label, entry if isinstance(entry, tuple) else (entry,))
        for aval, dimensions in zip(avals, labels.operands, strict=True)
        for label, entry in zip(dimensions, partitions(aval.sharding.spec), strict=True)
        if entry and label is not None
    )
    kept = {label for dimensions in labels.results for label in dimensions}
    granted: dict[Hashable, Axes] = {}
    for label, axes in sorted(wishes, key=lambda wish: (-wishes[wish], wish[0] not in kept)):
        if label not in granted and all(set(axes).isdisjoint(x) for x in granted.values()):
            granted[label] = axes
    return Split(next(x.sharding.mesh for x in avals if is_sharded(x)), labels, granted)


def alike(*arrays: jax.Array) -> Sequence[jax.Array]:
    """Shards arrays of one rank so that `jax.numpy` can broadcast them, preferably as the first."""
    avals = [jax.typeof(x) for x in arrays]
    if not is_sharded(*avals):
        return arrays
    return split(Labels(broadcasting(arrays), []), *avals).place(*arrays)


def broadcast_like(x: jax.Array, aval: Any) -> jax.Array:
    return jnp.broadcast_to(x, aval.shape, out_sharding=aval.sharding if is_sharded(aval) else None)


def stacked(operands: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """The operands of a batching rule, each with the mapped axis first."""
    pairs = zip(operands, dims, strict=True)
    moved = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    size = next(x.shape[0] for x, dim in zip(moved, dims, strict=True) if dim is not None)
    return [x if x.shape[0] == size else lax.broadcast(x[0], [size]) for x in moved]


def left_to_xla(function: Callable[..., Any], shardings: Any, *operands: jax.Array) -> Any:
    """Calls `function` as if the Explicit axes were Auto. `shardings` are those of its results."""
    mesh = jax.tree.leaves(shardings)[0].mesh
    auto = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    with jax.sharding.use_abstract_mesh(mesh):
        # Inside a `shard_map`, a backward pass cannot take values from under `auto_axes`.
        return jax.checkpoint(auto, prevent_cse=False)(*operands)


def vary_alike(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, a primitive's operands must all vary over the same mesh axes."""
    each = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*each)
    return [
        x if varying == union else lax.pcast(x, tuple(sorted(union - varying)), to="varying")
        for x, varying in zip(operands, each, strict=True)
    ]


def auto_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Among how many devices XLA is free to divide the op that is being lowered."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside `shard_map`.
        mesh, manual = context.mesh, context.manual_axes
        return math.prod(mesh.shape[name] for name in mesh.auto_axes if name not in manual)
    meshes = (aval.sharding.mesh for aval in ctx.avals_in)  # pyright: ignore[reportAttributeAccessIssue]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return context.num_devices
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)
