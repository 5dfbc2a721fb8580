"""A pass of the layer as a primitive, which JAX's transformations do not look into.

A pass may hold a `shard_map` over Auto axes. JAX cannot linearise one that is nested, `vmap`
refuses one along its `spmd_axis_name`, and the devices may be unknown until the pass is lowered.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_halfops._core.primitive import jvp_through
from jax_halfops._moe import auto_axes, orientation
from jax_halfops._moe.layout import Operands

Function = Callable[..., Any]


def sealed(function: Function, meaning: Function, *trees: Any) -> Any:
    """Calls `function`, but differentiates `meaning`. That gives only the first few arrays of the
    result, and the others count as constants. If one of the trees is the layer's `Operands`,
    `function` gets `swaps` for them when it is lowered."""
    leaves, tree = jax.tree.flatten(trees)
    traced, results = jax.make_jaxpr(function, return_shape=True)(*trees)

    def on_leaves(each: Function) -> Function:
        return lambda *leaves: jax.tree.leaves(each(*tree.unflatten(leaves)))

    def oriented(ctx: Any) -> Function:
        given = [each for each in tree.unflatten(ctx.avals_in) if isinstance(each, Operands)]
        options = {"swaps": orientation.find(ctx, *given)} if given else {}
        return on_leaves(functools.partial(function, **options))

    functions = {"function": on_leaves(function), "meaning": on_leaves(meaning)}
    outputs = _sealed_p.bind(*leaves, **functions, oriented=oriented, types=tuple(traced.out_avals))
    return jax.tree.structure(results).unflatten(outputs)


def _batch(leaves: Any, dims: Any, *, function: Function, meaning: Function, **_: Any) -> Any:
    results = sealed(*(jax.vmap(each, tuple(dims)) for each in (function, meaning)), *leaves)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    _, moved = jvp_through(params["meaning"], primals, tangents)
    constant = [ad.Zero(x.to_tangent_aval()) for x in params["types"][len(moved) :]]
    return _sealed_p.bind(*primals, **params), [*moved, *constant]


def _transpose(cotangents: Any, *operands: Any, meaning: Function, **_: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(given: dict[int, jax.Array]) -> list[jax.Array]:
        return meaning(*(given.get(i, x) for i, x in enumerate(operands)))

    zeros = {i: ad.instantiate_zeros(ad.Zero(aval)) for i, aval in linear.items()}
    (found,) = jax.vjp(of_linear, zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(operands))]


def _lower(ctx: Any, *operands: Any, oriented: Function, **_: Any) -> Any:
    function = oriented(ctx)

    def without_dead_steps(*leaves: jax.Array) -> list[jax.Array]:
        traced, used = jax.make_jaxpr(function)(*leaves), [True] * len(ctx.avals_out)
        pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)
        return jax.core.eval_jaxpr(pruned, traced.consts, *leaves)

    return auto_axes.lower(without_dead_steps, ctx, *operands)


_sealed_p = Primitive("halfops_moe_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(lambda *leaves, function, **_: function(*leaves))
_sealed_p.def_abstract_eval(lambda *_, types, **__: types)
batching.primitive_batchers[_sealed_p] = _batch
ad.primitive_jvps[_sealed_p] = _jvp
ad.primitive_transposes[_sealed_p] = _transpose
mlir.register_lowering(_sealed_p, _lower)
