"""What `jax.export` needs to accept our custom calls."""

import jax

from jax_halfops import _native


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` with which `jax.export.export` accepts our custom calls, and no others.

    A process that runs the exported program must import `jax_halfops` first. Later releases keep
    running it.
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, sorted(_native.TARGETS)))
