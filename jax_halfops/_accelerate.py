"""The switches that lower JAX's own primitives to our kernels.

Only the lowering changes, so tracing, derivatives and batching stay JAX's, and it does not matter
how or when a library imported a function of `lax`.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.core.primitives import approx_top_k_p, sort_p, top_k_p
from jax.interpreters import mlir

from jax_halfops._core import arguments, extension
from jax_halfops._core.primitive import in_our_form, warn_once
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
    """Makes every `jax.lax.top_k` in this process use our kernels on a GPU, or stops doing so.

    Calls that the kernels do not serve keep JAX's own lowering: other platforms, dtypes other than
    float16, bfloat16 and float32, and a symbolic `k` or row length.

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
    for platform in filter(None, {extension.PLATFORM, *extension.GPU_PLATFORMS}):
        for primitive in _SELECTIONS if name == "accelerate" else [top_k_p]:
            rule = functools.partial(_selection, primitive, platform)
            mlir.register_lowering(primitive, rule, platform=platform)
        if name == "accelerate" and platform != "rocm":
            rule = functools.partial(_ragged_dot, platform)
            mlir.register_lowering(ragged.primitive(), rule, platform=platform)
    _on.symmetric_difference_update([name])
    jax.clear_caches()


def _has_kernels(switch: str, platform: str) -> bool:
    if obstacle := extension.obstacle(platform):
        warn_once(f"{switch} has no effect: {obstacle}")
    return obstacle is None


def _selection(primitive: Primitive, platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
    is_float_top_k = primitive is top_k_p and ctx.avals_in[0].dtype in arguments.NATIVE_DTYPES
    choose = _SELECTIONS[primitive] if "accelerate" in _on else None
    choose = selection.any_top_k if is_float_top_k and "accelerate_top_k" in _on else choose
    ours = choose and not in_our_form.get() and choose(ctx, **params)
    if ours and _has_kernels(min(_on), platform):
        return mlir.lower_fun(ours)(ctx, *operands)
    # A platform that nobody has a rule for gets JAX's general one.
    return mlir.lower_fun(primitive.bind)(ctx.replace(platforms=("stock",)), *operands, **params)


def _ragged_dot(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    ours = "accelerate" in _on and ragged.replacement(ctx, **params)
    if ours and _has_kernels("accelerate", platform):
        return mlir.lower_fun(ours, multiple_results=False)(ctx, *operands)
    # Ours overwrote JAX's rule for CUDA, which is also its rule for ROCm.
    ctx = ctx.replace(platforms=("rocm" if platform == "cuda" else "stock",))
    return mlir.lower_fun(ragged.primitive().bind, multiple_results=False)(ctx, *operands, **params)
