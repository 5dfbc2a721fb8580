"""Extends a primitive's rules to operands that Explicit axes shard.

The primitive stays whole in jaxprs, so that `vmap` can add a sharded axis before anything is
decided. It becomes a `shard_map` when it is differentiated or lowered, and JAX then derives the
backward collectives from the forward ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_halfops import _sharding

Rule = Callable[..., Any]


def _of_some(function: Rule, operands: Sequence[Any], **params: Any) -> Rule:
    """`function` of a dictionary from positions to the operands that replace those there."""
    return lambda given: function(*(given.get(i, x) for i, x in enumerate(operands)), **params)


def jvp_through(
    function: Rule, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    """The JVP rule of a primitive that computes `function`."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    of_moving = _of_some(function, primals, **params)
    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


class ExplicitAxes:
    """`abstract_eval`, `jvp` and `transpose` each take the rule for one device first."""

    def __init__(self, primitive: Primitive, labels: Rule, sharded: Rule | None) -> None:
        self._primitive, self._labels = primitive, labels
        self._sharded = sharded or self._sum_over_shards

    def _listed(self, results: Any) -> list[Any]:
        return list(results) if self._primitive.multiple_results else [results]

    def _unlisted(self, results: Sequence[Any]) -> Any:
        return list(results) if self._primitive.multiple_results else results[0]

    def _split(self, *avals: Any, **params: Any) -> _sharding.Split:
        return _sharding.split(self._labels(*avals, **params), *avals)

    def _sum_over_shards(self, split: _sharding.Split, *operands: jax.Array, **params: Any) -> Any:
        def on_shard(*shards: jax.Array) -> list[jax.Array]:
            parts = self._listed(self._primitive.bind(*_sharding.vary_alike(*shards), **params))
            return list(map(lax.psum, parts, map(split.summed, split.labels.results)))

        return split.run(on_shard, *operands)

    def apply(self, *operands: jax.Array, **params: Any) -> Any:
        """The primitive, as a JAX function that binds it on shards."""
        split = self._split(*map(jax.typeof, operands), **params)
        if any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape):
            # JAX cannot fill in symbolic sizes inside a `shard_map`, so XLA must divide the op.
            bind = functools.partial(self._primitive.bind, **params)
            wanted = self._unlisted(list(map(split.sharding, split.labels.results)))
            with jax.sharding.use_abstract_mesh(split.mesh):
                return jax.sharding.auto_axes(bind, out_sharding=wanted)(*operands)
        with jax.disable_jit(False):  # Only under `jit` does `shard_map` take a type's mesh.
            results = jax.jit(functools.partial(self._sharded, split, **params))(*operands)
        return self._unlisted(results)

    def abstract_eval(self, rule: Rule, *avals: Any, **params: Any) -> Any:
        if not _sharding.is_sharded(*avals):
            return rule(*avals, **params)
        split = self._split(*avals, **params)
        whole = (x.update(sharding=split.sharding([None] * x.ndim)) for x in avals)
        pairs = zip(self._listed(rule(*whole, **params)), split.labels.results, strict=True)
        return self._unlisted([x.update(sharding=split.sharding(labels)) for x, labels in pairs])

    def jvp(self, rule: Rule, primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        if not _sharding.is_sharded(*map(jax.typeof, primals)):
            return rule(primals, tangents, **params)
        results, moved = jvp_through(self.apply, primals, tangents, **params)
        moved = [
            ad.Zero(jax.typeof(x).to_tangent_aval()) if t.dtype == jax.dtypes.float0 else t
            for x, t in zip(self._listed(results), self._listed(moved), strict=True)
        ]
        return results, self._unlisted(moved)

    def transpose(self, rule: Rule, cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
        linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
        avals = (linear[i] if i in linear else jax.typeof(x) for i, x in enumerate(operands))
        if not _sharding.is_sharded(*avals):
            return rule(cotangents, *operands, **params)
        transposed = jax.linear_transpose(_of_some(self.apply, operands, **params), linear)
        given = self._unlisted([ad.instantiate_zeros(x) for x in self._listed(cotangents)])
        (results,) = transposed(given)
        return [results.get(i) for i in range(len(operands))]
