"""sample as our custom call."""

import jax
import numpy as np

from jax_halfops._core import rows
from jax_halfops._core.primitive import Site


def sample(*operands: jax.Array, site: Site, sorts: bool, draws: bool) -> list[jax.Array]:
    results = [(1, np.int32)] * 2
    return list(rows.call("jax_halfops_sample_v1", results, *operands, site=site, draws=draws))
