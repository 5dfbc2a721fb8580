"""Makes a JAX primitive that lowers to our custom calls on a GPU and to plain XLA elsewhere."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_halfops import _native, _sharding
from jax_halfops._arguments import Implementation
from jax_halfops._sharded_rules import ExplicitAxes, Rule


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
    jvp: Rule,
    transpose: Rule | None = None,
    labels: Callable[..., _sharding.Labels],
    sharded: Rule | None = None,
    xla: Rule,
    native: Rule | None = None,
    default: Rule | None = None,
    auto: Rule | None = None,
    partitioned: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A primitive with an `implementation` parameter.

    Of the rules, only `batch`, `labels` and `sharded` ever see an operand with Explicit axes in its
    type. The others are applied to each device's shards.

    Args:
      op: the public function that errors name.
      name: the primitive's name in jaxprs.
      abstract_eval: `(*avals, **params)` to the results' avals.
      batch: `(operands, dims, **params)` to `(results, dims)`; some operand is mapped.
      jvp: as in `ad.primitive_jvps`.
      transpose: as in `ad.primitive_transposes`.
      labels: `(*avals, **params)` to the labels of the operands' and the results' dimensions.
      sharded: `(split, *operands, **params)` to a list of results, from the primitive on shards. By
        default, each result is summed over the sharded labels that it lacks.
      xla: the op as a JAX function of `(*operands, **params)`, without `implementation`.
      native: likewise, around `jax.ffi.ffi_call`, if there is a kernel.
      default: takes the place of `native` when `implementation` is None.
      auto: takes the place of `xla`, and of `default`, when `implementation` is None and Auto axes
        span several devices. XLA would gather the operands of a plain custom call.
      partitioned: a `native` that XLA can divide among Auto axes; it also takes `devices`.
      multiple_results: whether the results are a sequence.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    explicit = ExplicitAxes(primitive, labels, sharded)

    @functools.cache
    def compiled(**params: Any) -> Rule:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Any:
        # Left to itself, `jit` would hunt for the source of a NaN by calling this again, for ever.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(**params)(*operands)
        for kind, is_invalid in [("nan", jnp.isnan), ("inf", jnp.isinf)]:
            if getattr(jax.config, f"jax_debug_{kind}s") and any(
                is_invalid(x).any() for x in jax.tree.leaves(results)
            ):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {op}")
        return results

    def batch_if_mapped(_axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return batch(operands, dims, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if multiple_results else None

    def choose(platform: str | None, devices: int, implementation: Implementation) -> Rule:
        natively = native and _runs_natively(op, platform, implementation)
        if devices > 1 and natively and partitioned:
            return functools.partial(partitioned, devices=devices)
        if devices > 1 and implementation is None:
            return auto or xla
        if native and natively:
            return default if default and implementation is None else native
        return xla

    def lower(
        platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
    ) -> Any:
        if _sharding.is_sharded(*ctx.avals_in):
            form = explicit.apply
        else:
            form = choose(platform, _sharding.auto_devices(ctx), params.pop("implementation"))
        return mlir.lower_fun(functools.partial(form, **params), multiple_results)(ctx, *operands)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(functools.partial(explicit.abstract_eval, abstract_eval))
    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    ad.primitive_jvps[primitive] = functools.partial(explicit.jvp, jvp)
    if transpose:
        ad.primitive_transposes[primitive] = functools.partial(explicit.transpose, transpose)
    for platform in {None, _native.PLATFORM, *_native.GPU_PLATFORMS}:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive
