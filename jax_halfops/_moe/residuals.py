"""What a layer that devices divide keeps for its backward pass.

JAX would keep each operand as a device sees it, after `reshard` and `pcast`. That is another array,
so `scan` would stack a copy of every layer's matrices, and gathered ones would stay gathered.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# Like `checkpoint_name`, which `jax.linear_transpose` cannot pass through to reach our own error.
_kept_p = Primitive("halfops_moe_kept")
_kept_p.def_impl(lambda x: x)
_kept_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_kept_p)
ad.defjvp(_kept_p, lambda tangent, _: tangent)
ad.primitive_transposes[_kept_p] = lambda cotangent, _: [cotangent]
mlir.register_lowering(_kept_p, lambda _, x: [x])  # pyright: ignore[reportArgumentType]


def _is_kept(primitive: Primitive, *_: Any, **__: Any) -> bool:
    return primitive is _kept_p


def kept(arrays: Any) -> Any:
    """Marks the routing or the pre-activation."""
    return jax.tree.map(_kept_p.bind, arrays)


def keeping_little(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Its backward pass gets only its own operands, and what is `kept`."""
    return jax.checkpoint(function, prevent_cse=False, policy=_is_kept)
