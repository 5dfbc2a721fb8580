"""Checks the given wheel's tag, size and contents, and that its installed kernels load."""

import re
import sys
import zipfile
from pathlib import Path

from jax_halfops._core import extension

wheel = Path(sys.argv[1])
size, names = wheel.stat().st_size, zipfile.ZipFile(wheel).namelist()
print(f"{wheel.name}: {size / 1e6:.1f} MB")
assert "manylinux" in wheel.name
assert size < 25e6
assert "jax_halfops/py.typed" in names
libraries = [name for name in names if re.search(r"\.(so|a)(\.|$)", name)]
assert [name.split(".")[0] for name in libraries] == ["jax_halfops/_kernels"], libraries
assert extension.PLATFORM, extension.obstacle("cuda")
assert not extension.BLAS_OBSTACLE, extension.BLAS_OBSTACLE
