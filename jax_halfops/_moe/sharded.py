"""An expert layer on Explicit axes. Each device runs the whole layer on its own tokens, experts and
hidden columns, and the devices that share a token add their parts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_halfops._core import sharding
from jax_halfops._moe import residuals
from jax_halfops._moe.auto_axes import mesh_of, narrowed_alike
from jax_halfops._moe.layer import layer
from jax_halfops._moe.layout import Arrangement, Experts, Operands, Projection, Spec
from jax_halfops._quantized import division
from jax_halfops._quantized.division import halves


def _axes(x: jax.Array, dimension: int) -> sharding.Axes:
    entry = sharding.partitions(jax.typeof(x).sharding.spec)[dimension]
    return entry if isinstance(entry, tuple) else (entry,) if entry else ()


def _as_pair(spec: Spec, experts: Experts) -> tuple[Spec, Experts]:
    """Halves that were sharded along their columns would part each gate from its up column."""
    axis, (joined,) = 1 if spec.transpose else 2, experts.up
    up = tuple(map(Projection, halves(joined.matrices, axis), halves(joined.bias, 1)))
    return spec._replace(arrangement=Arrangement.PAIR), experts._replace(up=up)


def _divides_hidden(spec: Spec, experts: Experts, parts: int) -> bool:
    """Quantized matrices part only between blocks."""
    up_parts = parts * (2 if spec.arrangement == Arrangement.HALVES else 1)
    ups = (division.divides(each.matrices, 1, up_parts) for each in experts.up)
    return all(ups) and division.divides(experts.down.matrices, 2, parts)


def _is_mapped_along_explicit_axes(mesh: Any) -> bool:
    """Whether a `vmap` is in force along one. By default, `shard_map` takes all the other axes."""
    left = []

    def probe() -> None:
        left.extend(jax.sharding.get_abstract_mesh().explicit_axes)

    jax.eval_shape(jax.shard_map(probe, mesh=mesh, in_specs=(), out_specs=None))
    return bool(left)


def across_devices(
    spec: Spec, choices: jax.Array, given: Operands, has_tangents: bool
) -> jax.Array:
    if not sharding.is_sharded(*map(jax.typeof, jax.tree.leaves((choices, given)))):
        return layer(spec, choices, given)
    divided = functools.partial(_divided, spec, has_tangents)
    return (residuals.keeping_little(divided) if has_tangents else divided)(choices, given)


def _divided(spec: Spec, has_tangents: bool, choices: jax.Array, given: Operands) -> jax.Array:
    """`w_out` decides how the experts and the hidden width are divided, and `x` the tokens."""
    given = given.with_wide_biases() if has_tangents else given
    x, weights, experts = given
    leaves, tree = jax.tree.flatten((choices, given))
    mesh = mesh_of(*map(jax.typeof, leaves))
    like_x = jax.NamedSharding(mesh, jax.typeof(x).sharding.spec)
    if any(jax.export.is_symbolic_dim(size) or not size for y in leaves for size in y.shape):
        # Inside a `shard_map`, JAX cannot fill in symbolic sizes and XLA crashes on empty ones.
        return sharding.left_to_xla(lambda *x: layer(spec, *tree.unflatten(x)), like_x, *leaves)
    # JAX cannot linearise a `shard_map` inside another, or inside `vmap` along an Explicit axis.
    is_nested = has_tangents and jax.typeof(x).manual_axis_type.varying
    if spec.activation.holds_explicit or is_nested or _is_mapped_along_explicit_axes(mesh):
        whole = jax.reshard((choices, given), jax.NamedSharding(mesh, jax.P()))
        return jax.reshard(layer(spec, *whole), like_x)
    w_out = jax.tree.leaves(experts.down.matrices)[0]
    by_expert, by_hidden = _axes(w_out, 0), _axes(w_out, 2 if spec.for_down().transpose else 1)
    if not _divides_hidden(spec, experts, division.devices(mesh, by_hidden)):
        by_hidden = ()
    if by_hidden and spec.arrangement == Arrangement.HALVES:
        spec, experts = _as_pair(spec, experts)
    summed = by_expert + by_hidden
    axes = {i: tuple(a for a in _axes(x, i) if a not in summed) for i in range(x.ndim - 1)}
    tokens, axes = [*axes, None], axes | {"g": by_expert, "h": by_hidden}

    def labels_of(
        spec: Spec, projection: Projection, inputs: str | None, outputs: str | None
    ) -> list[Any]:
        matrices = ["g", outputs, inputs] if spec.transpose else ["g", inputs, outputs]
        each = division.labels(projection.matrices, matrices)
        return each + [["g", outputs]] * (projection.bias is not None)

    whole = choices, Operands(x, weights, experts)
    operands = jax.tree.leaves(whole)
    labels = [tokens] * (2 if weights is None else 3)
    labels += [each for up in experts.up for each in labels_of(spec, up, None, "h")]
    labels += labels_of(spec.for_down(), experts.down, "h", None)
    split = sharding.Split(
        mesh, sharding.Labels(labels, [tokens]), {k: v for k, v in axes.items() if v}
    )

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        choices, (x, weights, experts) = narrowed_alike(shards, whole)
        if by_expert:
            count = experts.down.matrices.shape[0]
            choices = jnp.maximum(choices, -1) - lax.axis_index(by_expert) * count
        if by_hidden and (bias := experts.down.bias) is not None:
            bias = jnp.where(lax.axis_index(by_hidden) == 0, bias, jnp.zeros_like(bias))
            experts = experts._replace(down=experts.down._replace(bias=bias))
        return [split.total(layer(spec, choices, Operands(x, weights, experts)), tokens)]

    with jax.disable_jit(False):  # Only under `jit` does `shard_map` take a type's mesh.
        (y,) = jax.jit(functools.partial(split.run, on_shard))(*map(split.summable, operands))
    return jax.reshard(y, like_x)
