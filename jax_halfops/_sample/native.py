"""sample as our custom call."""

import jax
import numpy as np

from jax_halfops._core import rows
from jax_halfops._core.primitive import Site


def sample(logits: jax.Array, words: jax.Array, *, site: Site, sorts: bool) -> list[jax.Array]:
    return list(rows.call("jax_halfops_sample_v1", [(1, np.int32)] * 2, logits, words, site=site))
