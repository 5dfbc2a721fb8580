"""Builds harness.cc, and puts it between XLA and the installed extension."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
from host import layer

FOLDER = Path(__file__).resolve().parent
CURRENT_DEVICE = "_ZN7halfops3gpu13CurrentDeviceERNS0_6DeviceE"


def build(folder):
    path = Path(folder, "harness.so")
    includes = [FOLDER.parent, FOLDER.parents[1] / "csrc", jax.ffi.include_dir()]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-o", path]
    command += [FOLDER / "harness.cc", *(f"-I{each}" for each in includes)]
    subprocess.run(command, check=True)
    return path


class Harness(layer.Wrapper):
    """Make it before importing jax_halfops."""

    def __init__(self, path):
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        super().__init__(ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))

        register = jax.ffi.register_ffi_target

        def register_wrapped(name, stages, **options):
            register(name, stages | {"execute": self.wrap(stages["execute"])}, **options)

        with mock.patch.object(jax.ffi, "register_ffi_target", register_wrapped):
            import jax_halfops  # noqa: F401

        self.extension = sys.modules["jax_halfops._kernels"].__file__
        real = ctypes.cast(ctypes.CDLL(self.extension)[CURRENT_DEVICE], ctypes.c_void_p)
        ctypes.c_void_p.in_dll(self.library, "halfops_real_device").value = real.value
