"""What the switch decides about a call of one of JAX's primitives, and how it tells the user."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_halfops._core.arguments import describe

LARGE_EXPANSION_BYTES = 10**9

_logger = logging.getLogger("jax_halfops")
_has_warned = False


class Taken(NamedTuple):
    function: Callable[..., Any]  # Of the operands.
    why: str
    # Whether its results must get the Auto shardings that XLA would infer for JAX's own.
    follows_stock: bool = False


class Left(NamedTuple):
    why: str
    cure: str = "call jax_halfops.ragged_dot in its place"  # Only a ragged product's is shown.


Verdict = Taken | Left


def _call(op: str, ctx: Any) -> str:
    return f"{op}({', '.join(map(describe, ctx.avals_in))})"


def log(op: str, ctx: Any, verdict: Verdict) -> None:
    outcome = "taken" if isinstance(verdict, Taken) else "left to JAX"
    _logger.info("%s: %s, because %s", _call(op, ctx), outcome, verdict.why)


def warn_of_expansion(op: str, ctx: Any, verdict: Left, expanded_bytes: int) -> None:
    """Only of the first large one. Unlike `warnings`, no filter can make this an error."""
    global _has_warned
    if expanded_bytes > LARGE_EXPANSION_BYTES and not _has_warned:
        _has_warned = True
        _logger.warning(
            "jax_halfops left %s to JAX, because %s. XLA may expand it to %.1f GB. To avoid that, "
            "%s. The logger 'jax_halfops' reports every call at INFO.",
            *(_call(op, ctx), verdict.why, expanded_bytes / 1e9, verdict.cure),
        )
