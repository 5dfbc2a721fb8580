"""A step of the layer as a primitive: a JAX function, with a faster twin made of custom calls.

The function stays the step's meaning. It runs where the twin cannot, and it is what `vmap` and
further derivatives see, so the twins need no rules of their own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from jax_halfops._core import extension, lowering, sharding
from jax_halfops._core.primitive import Site, define, jvp_through
from jax_halfops._moe import orientation
from jax_halfops._moe.layout import Projection, Spec
from jax_halfops._moe.native import TARGETS

Function = Callable[..., Any]


class Step(NamedTuple):
    """Its functions take `(spec, *pytrees, **options)`."""

    function: Function
    native: Function | None
    # For a step that is linear in its last pytree. It takes the cotangent after that one.
    transpose: Function | None
    spec: Spec
    tree: Any
    options: tuple[tuple[str, Any], ...]

    def call(self, function: Function, *leaves: Any) -> Any:
        return function(self.spec, *self.tree.unflatten(leaves), **dict(self.options))

    def run(self, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.call(self.function, *leaves))


def _bind(
    function: Function,
    spec: Spec,
    trees: Sequence[Any],
    options: dict[str, Any],
    *,
    native: Function | None = None,
    transpose: Function | None = None,
) -> Any:
    leaves, tree = jax.tree.flatten(trees)
    step = Step(function, native, transpose, spec, tree, tuple(options.items()))
    implementation = spec.implementation if native else "xla"
    results = _step_p.bind(*sharding.vary_alike(*leaves), step=step, implementation=implementation)
    return jax.tree.structure(_result_types(step, *leaves)).unflatten(results)


def fused(native: Function) -> Callable[[Function], Function]:
    """Decorates a step's function."""

    def decorator(function: Function) -> Function:
        @functools.wraps(function)
        def step(spec: Spec, *trees: Any, **options: Any) -> Any:
            if not spec.has_kernels:
                return function(spec, *trees, **options)
            return _bind(function, spec, trees, options, native=native)

        return step

    return decorator


def linear(function: Function, transpose: Function, spec: Spec, *trees: Any) -> Any:
    """Calls a function that is linear in its last pytree, with a transpose of our own."""
    return _bind(function, spec, trees, {}, transpose=transpose)


@functools.lru_cache(maxsize=256)
def _traced_types(step: Step, *types: jax.ShapeDtypeStruct) -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(functools.partial(step.call, step.function), *types)


def _result_types(step: Step, *operands: Any) -> Any:
    return _traced_types(step, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))


def _abstract_eval(*operands: Any, step: Step, **_: Any) -> list[Any]:
    first = operands[0]
    like = functools.partial(first.update, sharding=first.sharding.update(spec=jax.P()))
    types = jax.tree.leaves(_result_types(step, *operands))
    return [like(shape=x.shape, dtype=x.dtype, weak_type=False) for x in types]


def _batch(operands: Any, dims: Any, *, step: Step, **_: Any) -> Any:
    results = jax.vmap(step.run, tuple(dims))(*operands)
    return results, [0] * len(results)


def _transpose(cotangents: Any, *operands: Any, step: Step, **_: Any) -> list[Any]:
    if step.transpose is None:
        raise NotImplementedError("moe: the layer is not linear, so use jax.vjp to transpose it")
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    gradients = jax.tree.leaves(
        step.transpose(step.spec, *step.tree.unflatten(operands), cotangent)
    )
    padded = [None] * (len(operands) - len(gradients)) + gradients
    return [x if ad.is_undefined_primal(y) else None for x, y in zip(padded, operands, strict=True)]


def _native(*operands: jax.Array, step: Step, site: Site) -> list[jax.Array]:
    if step.native is None or not extension.TARGETS.issuperset(TARGETS):  # As on AMD GPUs.
        return step.run(*operands)
    return jax.tree.leaves(step.call(step.native, *operands))


def _rewrite(ctx: Any, *, step: Step, **_: Any) -> Function | None:
    """A product with transposed matrices, in a layer that is not lowered as a whole."""
    types = step.tree.unflatten(ctx.avals_in)[-1]
    is_product = isinstance(types, Projection) and not lowering.is_lowering_ours.get()
    if not (is_product and orientation.is_transposed(ctx, types)):
        return None

    def as_stored(*leaves: jax.Array) -> Any:
        *rest, projection = step.tree.unflatten(leaves)
        trees, options = (*rest, orientation.swapped(projection)), dict(step.options)
        return _bind(step.function, step.spec.transposed(), trees, options, native=step.native)

    return as_stored


def _whole(*operands: Any, step: Step, **_: Any) -> sharding.Labels:
    results = jax.tree.leaves(_result_types(step, *operands))
    return sharding.Labels(*([[None] * x.ndim for x in each] for each in (operands, results)))


_step_p = define(
    "moe",
    "halfops_moe_step",
    abstract_eval=_abstract_eval,
    batch=_batch,
    jvp=lambda primals, tangents, *, step, **_: jvp_through(step.run, primals, tangents),
    transpose=_transpose,
    labels=_whole,
    rewrite=_rewrite,
    xla=lambda *operands, step, site: step.run(*operands),
    native=_native,
    native_on_auto_axes=True,  # `auto_axes` has divided the tokens if it could.
    multiple_results=True,
)
