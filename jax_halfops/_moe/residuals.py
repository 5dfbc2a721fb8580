"""What a layer that devices divide keeps for its backward pass.

JAX would keep each operand as a device sees it, after `reshard` and `pcast`. That is another array,
so `scan` would stack a copy of every layer's matrices, and gathered ones would stay gathered.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

_NAME = "halfops_moe_kept"
_POLICY = jax.checkpoint_policies.save_only_these_names(_NAME)


def kept(arrays: Any) -> Any:
    """Marks the routing or the pre-activation."""
    return jax.tree.map(lambda x: checkpoint_name(x, _NAME), arrays)


def keeping_little(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Its backward pass gets only its own operands, and what is `kept`."""
    return jax.checkpoint(function, prevent_cse=False, policy=_POLICY)
