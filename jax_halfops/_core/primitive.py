"""Makes a JAX primitive that lowers to our custom calls on a GPU and to plain XLA elsewhere."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_halfops._core import extension, lowering, sharding
from jax_halfops._core.explicit import ExplicitAxes, Rule


class Site(NamedTuple):
    """What an implementation is told about the call that it lowers."""

    platform: str | None
    devices: int  # Among which XLA may divide the call, along Auto axes.
    allows_xla: bool  # `implementation` is None, so the native one may use XLA where it is faster.

    @property
    def is_divided(self) -> bool:
        """Whether XLA must be able to partition the call. It gathers a custom call's operands."""
        return self.allows_xla and self.devices > 1


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def expose_to_checkify(x: jax.Array) -> jax.Array:
    """`checkify` looks for NaN only after JAX's own primitives. XLA drops this one."""
    return x * 1 if jnp.issubdtype(x.dtype, jnp.inexact) else x


def jvp_through(function: Rule, primals: Sequence[Any], tangents: Any, **params: Any) -> Any:
    """The JVP rule of a primitive that computes `function`."""

    def of_moving(given: dict[int, jax.Array]) -> Any:
        return function(*(given.get(i, x) for i, x in enumerate(primals)), **params)

    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def report_fallback(op: str, site: Site, obstacle: str, doing: str = "running") -> None:
    """Raises if the caller asked for our kernels, and warns if a GPU goes without them."""
    if not site.allows_xla:
        raise RuntimeError(f"{op}: implementation='native' cannot run: {obstacle}")
    if site.platform in extension.GPU_PLATFORMS:
        warn_once(f"jax_halfops is {doing} through plain XLA: {obstacle}")


def _has_kernels(op: str, site: Site) -> bool:
    if obstacle := extension.obstacle(site.platform):
        report_fallback(op, site, obstacle)
    return obstacle is None


def define(
    op: str,
    name: str,
    *,
    abstract_eval: Rule,
    batch: Rule,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    labels: Callable[..., sharding.Labels],
    sharded: Rule | None = None,
    rewrite: Rule | None = None,
    xla: Rule,
    native: Rule | None = None,
    native_on_auto_axes: bool = False,
    multiple_results: bool = False,
) -> Primitive:
    """A primitive with an `implementation` parameter.

    Args:
      op: the public function that errors name.
      name: the primitive's name in jaxprs.
      abstract_eval: `(*avals, **params)` to the results' avals, for unsharded ones.
      batch: `(operands, dims, **params)` to `(results, dims)`; some operand is mapped.
      jvp: as in `ad.primitive_jvps`. The operands' shardings agree. Integer ops have none.
      transpose: as in `ad.primitive_transposes`. Its results may have any sharding.
      labels: `(*avals, **params)` to the labels of the operands' and the results' dimensions.
      sharded: `(split, *operands, **params)` to a list of results, from the primitive on shards. By
        default, each result is summed over the sharded labels that it lacks.
      rewrite: `(ctx, **params)` to a JAX function to lower in place of the call, or to None.
      xla: the op on one shard, as a JAX function of `(*operands, site, **params)`. It does not get
        `implementation`.
      native: likewise, around custom calls, if there is a kernel.
      native_on_auto_axes: whether `native` also serves a call that XLA may divide. XLA gathers the
        operands of custom calls that `rows.call` did not make.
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

    def lower(platform: str | None, ctx: mlir.LoweringRuleContext, *x: Any, **params: Any) -> Any:
        if rewrite and (rewritten := rewrite(ctx, **params)):
            return lowering.lower_ours(rewritten, ctx, *x)
        function = explicit.apply
        if not sharding.is_sharded(*ctx.avals_in):
            wish = params.pop("implementation")
            params["site"] = site = Site(platform, sharding.auto_devices(ctx), wish is None)
            can = native and wish != "xla" and _has_kernels(op, site)
            can = can and (native_on_auto_axes or not site.is_divided)
            function = native if native and can else xla
        return lowering.lower_ours(functools.partial(function, **params), ctx, *x)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(functools.partial(explicit.abstract_eval, abstract_eval))
    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    if jvp:
        ad.primitive_jvps[primitive] = functools.partial(explicit.jvp, jvp)
    if transpose:
        ad.primitive_transposes[primitive] = functools.partial(explicit.transpose, transpose)
    for platform in {None, extension.PLATFORM, *extension.GPU_PLATFORMS}:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive
