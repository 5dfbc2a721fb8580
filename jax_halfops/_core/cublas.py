"""Finds the cuBLAS that JAX uses. Only some products need it, so the rest run without."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

# With both plugins installed it is 12, which runs on every driver that either does.
MAJOR = 12 if importlib.util.find_spec("jax_cuda12_plugin") else 13


def _path(name: str) -> str:
    """In NVIDIA's wheel, or else a bare name, which the system looks up."""
    file, wheel = f"{name}.so.{MAJOR}", "cublas" if MAJOR == 12 else "cu13"
    paths = (Path(folder, "nvidia", wheel, "lib", file).absolute() for folder in sys.path)
    return str(next(filter(Path.exists, paths), file))


def load(extension: ModuleType) -> str | None:
    """Returns why it failed, with the cure."""
    if failure := extension.load_cublas(_path("libcublasLt"), _path("libcublas")):
        package = "nvidia-cublas-cu12>=12.8.4" if MAJOR == 12 else "jax[cuda13]"
        return f'cuBLAS {MAJOR} is missing or unfit ({failure}); run `pip install "{package}"`'
    return None
