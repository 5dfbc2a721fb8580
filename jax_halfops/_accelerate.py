"""The switches that lower JAX's own primitives to our kernels.

Only the lowering changes, so tracing, derivatives and batching stay JAX's, and it does not matter
how or when a library imported a function of `lax`.
"""

import functools
import inspect
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.core.primitives import approx_top_k_p, sort_p, top_k_p
from jax.interpreters import mlir

from jax_halfops._core import arguments, extension, lowering, propagation, sharding, verdict
from jax_halfops._core.explicit import Rule
from jax_halfops._core.primitive import warn_once
from jax_halfops._core.verdict import Left, Taken, Verdict
from jax_halfops._ragged import stock as ragged
from jax_halfops._top_k import stock as selection

_SELECTIONS = {
    top_k_p: selection.top_k,
    approx_top_k_p: selection.approx_top_k,
    sort_p: selection.sort,
}
_on: set[str] = set()  # JAX cannot unregister a lowering, so ours stay and consult this.


def accelerate(enabled: bool = True) -> None:
    """Makes JAX's own selections, sorts and ragged products use our kernels on a GPU everywhere in
    this process, or stops doing so.

    It takes `top_k`, `approx_max_k`, `approx_min_k`, `sort` and `ragged_dot` of `jax.lax`, with
    their gradients. Calls that the kernels do not serve, or not faster, keep JAX's own lowering.
    The logger `jax_halfops` says at INFO what happened to each call, and why.
    `accelerate_top_k` is a switch of its own, and `lax.top_k` is ours while either is on.

    A change clears JAX's in-memory caches, so jitted functions compile again on their next call.
    Call it once, at the start of the program.

    >>> ho.accelerate()
    >>> rhs = jnp.array([[[2.0]], [[3.0]]], jnp.bfloat16)
    >>> jax.lax.ragged_dot(jnp.ones((3, 1), jnp.bfloat16), rhs, jnp.array([1, 2])).tolist()
    [[2.0], [3.0], [3.0]]
    >>> ho.accelerate(False)
    """
    _switch("accelerate", enabled)


def accelerate_top_k(enabled: bool = True) -> None:
    """Like `accelerate`, but for `jax.lax.top_k` alone, of which it takes the same calls.

    A change clears JAX's in-memory caches, so jitted functions compile again on their next call.
    Call it once, at the start of the program.

    >>> ho.accelerate_top_k()
    >>> jax.lax.top_k(jnp.array([1.0, 7.0, 3.0]), 2)[1].tolist()
    [1, 2]
    >>> ho.accelerate_top_k(False)
    """
    _switch("accelerate_top_k", enabled)


def _switch(name: str, enabled: bool) -> None:
    if arguments.flag(name, "enabled", enabled) == (name in _on):
        return
    for primitive, replace in _replacers(name).items():
        for platform in filter(None, {extension.PLATFORM, *extension.GPU_PLATFORMS}):
            if primitive in _SELECTIONS or platform != "rocm":
                rule = functools.partial(_lower, primitive, replace, platform)
                mlir.register_lowering(primitive, rule, platform=platform)
    _on.symmetric_difference_update([name])
    jax.clear_caches()


def _replacers(switch: str) -> dict[Primitive, Rule]:
    """The primitives that a switch takes. Each has a function of a lowering rule's context and
    parameters, which gives its verdict on the call."""
    if switch == "accelerate_top_k":
        return {top_k_p: _SELECTIONS[top_k_p]}
    return {**_SELECTIONS, ragged.primitive(): ragged.replacement}


def _is_plain(x: Any) -> bool:
    """Whether a type says no more than a shape, a dtype, and the mesh axes that shard it or that
    it varies over. A memory space, a layout, reduced axes or anything newer make it differ."""
    if type(x) is not ShapedArray:
        return False
    mesh, spec = x.sharding.mesh, jax.P(*sharding.partitions(x.sharding.spec))
    return x == ShapedArray(
        x.shape,
        x.dtype,
        x.weak_type,
        sharding=jax.NamedSharding(mesh, spec),
        manual_axis_type=jax.sharding.ManualAxisType(varying=x.manual_axis_type.varying),
    )


def _judge(replace: Rule, ctx: Any, params: dict[str, Any]) -> Verdict:
    """The signature of `replace` lists the parameters that it knows."""
    try:
        inspect.signature(replace).bind(ctx, **params)
    except TypeError as error:
        return Left(f"we do not know its parameters ({error})")
    # In this mode every primitive needs a partitioning rule, and custom calls have none.
    if getattr(jax.config, "jax_partitioning", False):
        return Left("jax_partitioning is on", "turn that off")
    if not all(map(_is_plain, (*ctx.avals_in, *ctx.avals_out))):
        return Left("a type has a memory space, a layout, or reduced or unreduced axes")
    return replace(ctx, **params)


def _sharded_like_stock(ours: Rule, stock: Rule, *operands: jax.Array) -> list[jax.Array]:
    results = (jax.tree.leaves(function(*operands)) for function in (ours, stock))
    return list(map(propagation.sharded_like, *results))


def _lower(
    primitive: Primitive, replace: Rule, platform: str, ctx: Any, /, *operands: Any, **params: Any
) -> Any:
    switch = next((name for name in sorted(_on) if primitive in _replacers(name)), None)
    if switch and not lowering.is_lowering_ours.get():
        found = _judge(replace, ctx, params)
        if isinstance(found, Taken) and (obstacle := extension.obstacle(platform)):
            warn_once(f"{switch} has no effect: {obstacle}")
            found = Left(obstacle)
        verdict.log(primitive.name, ctx, found)
        if isinstance(found, Taken):
            ours, stock = found.function, functools.partial(primitive.bind, **params)
            if found.follows_stock:
                ours = functools.partial(_sharded_like_stock, ours, stock)
            return lowering.lower_ours(ours, ctx, *operands)
        verdict.warn_of_expansion(primitive.name, ctx, found, ragged.expanded_bytes(ctx, params))
    # Ours overwrote JAX's ragged rule for CUDA, which is also its rule for ROCm. A platform that
    # nobody has a rule for gets JAX's general one.
    like = "rocm" if platform == "cuda" and primitive not in _SELECTIONS else "stock"
    return lowering.lower_as_on(like, primitive, ctx, *operands, **params)
