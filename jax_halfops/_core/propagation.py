"""Keeps our own division of a call among Auto axes from spreading to the rest of the program."""

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir


def can_stop() -> bool:
    """Only Shardy has barriers. GSPMD is the older partitioner."""
    return jax.config.jax_use_shardy_partitioner  # pyright: ignore[reportAttributeAccessIssue]


def barrier(x: jax.Array) -> jax.Array:
    """The identity, through which no sharding propagates."""
    return _barrier_p.bind(x)


def sharded_like(result: jax.Array, model: jax.Array) -> jax.Array:
    """`result`, with the sharding that XLA infers for `model`, which it then does not compute."""
    always = _barrier_p.bind(np.True_)  # So XLA drops the select only once it has the shardings.
    return lax.select(always, barrier(result), model)


def _lower_barrier(_ctx: mlir.LoweringRuleContext, x: ir.Value) -> list[ir.Value]:
    if not can_stop():
        return [x]
    no_direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
    return [sdy.propagation_barrier(x, no_direction)]


_barrier_p = Primitive("halfops_propagation_barrier")
_barrier_p.def_impl(lambda x: x)
_barrier_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_barrier_p)
ad.defjvp(_barrier_p, lambda tangent, _: tangent)
mlir.register_lowering(_barrier_p, _lower_barrier)  # pyright: ignore[reportArgumentType]
