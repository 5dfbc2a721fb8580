"""Fails if the installed extension has outgrown the budgets of docs/building.md.

Each instance of a kernel is compiled for every architecture, so their number sets the install's
time. The size is that of the build in .ci/run: PTX for sm_80, and Hopper's own kernels.
"""

import re
from pathlib import Path

from jax_halfops import _kernels

MOST_KERNELS, MOST_BYTES = 250, 10.5e6

contents = Path(_kernels.__file__).read_bytes()
# The runtime finds a kernel by its mangled name, and all of ours are in anonymous namespaces.
kernels = set(re.findall(rb"_ZN7halfops\w+_GLOBAL__N_\w+", contents))
print(f"{len(kernels)} kernels, {len(contents) / 1e6:.1f} MB")
assert len(kernels) > MOST_KERNELS / 2, "the count misses kernels, or the budget is far too loose"
assert len(kernels) <= MOST_KERNELS, "too many kernels; replace a template parameter by an argument"
assert len(contents) <= MOST_BYTES, "the extension is too large; look for unrolled or inlined code"
