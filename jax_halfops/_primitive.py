"""Makes a JAX primitive that lowers to our custom calls on a GPU and to plain XLA elsewhere."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_halfops import _native
from jax_halfops._arguments import Implementation

Rule = Callable[..., Any]


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _runs_natively(op: str, platform: str | None, implementation: Implementation) -> bool:
    if implementation == "xla":
        return False
    obstacle = _native.obstacle(platform)
    if obstacle and implementation == "native":
        raise RuntimeError(f"{op}: implementation='native' cannot run: {obstacle}")
    if obstacle and platform in _native.GPU_PLATFORMS:
        warn_once(f"jax_halfops is running through plain XLA: {obstacle}")
    return obstacle is None


def define(
    op: str,
    name: str,
    *,
    abstract_eval: Rule,
    batch: Rule,
    xla: Rule,
    native: Rule,
    default: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A primitive with an `implementation` parameter. The caller adds its derivative rules.

    Args:
      op: the public function that errors name.
      name: the primitive's name in jaxprs.
      abstract_eval: `(*avals, **params)` to the results' avals.
      batch: `(operands, dims, **params)` to `(results, dims)`; some operand is mapped.
      xla: the op as a JAX function of `(*operands, **params)`, without `implementation`.
      native: likewise, around `jax.ffi.ffi_call`.
      default: takes the place of `native` when `implementation` is None.
      multiple_results: whether the results are a sequence.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)

    @functools.cache
    def compiled(**params: Any) -> Rule:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def batch_if_mapped(_axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return batch(operands, dims, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if multiple_results else None

    def lower(
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        implementation: Implementation,
        **params: Any,
    ) -> Any:
        form = xla
        if _runs_natively(op, platform, implementation):
            form = default if default and implementation is None else native
        return mlir.lower_fun(functools.partial(form, **params), multiple_results)(ctx, *operands)

    primitive.def_impl(run_eagerly)
    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    for platform in {None, _native.PLATFORM, *_native.GPU_PLATFORMS}:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive


def vary_alike(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, a primitive's operands must all vary over the same mesh axes."""
    each = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*each)
    return [
        x if varying == union else lax.pcast(x, tuple(sorted(union - varying)), to="varying")
        for x, varying in zip(operands, each, strict=True)
    ]
