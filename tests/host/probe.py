"""Runs the kernel of probes.cc. As a script: python -m host.probe VENDOR SANITIZER FAULT."""

import sys

import jax
import numpy as np

from host import layer


def load(host):
    """A function that runs the kernel, and tells whether its result is right."""
    handler = host.wrap(jax.ffi.pycapsule(host.library.halfops_probe))
    jax.ffi.register_ffi_target("probe", handler, platform="cpu")
    lanes, _ = layer.VENDORS[host.vendor]

    def is_right(fault="", threads=256, shared_bytes=1024):
        x = np.arange(threads, dtype=np.uint32) ** 2
        call = jax.ffi.ffi_call("probe", jax.ShapeDtypeStruct(x.shape, x.dtype))
        y = np.asarray(call(x, fault=fault, shared_bytes=np.int64(shared_bytes)))
        warps = x[::-1].reshape(-1, lanes)
        return np.array_equal(y, (warps + warps.sum(axis=1, keepdims=True)).ravel())

    return is_right


if __name__ == "__main__":
    vendor, sanitizer, fault = sys.argv[1:]
    load(layer.Layer(vendor, sanitizer))(fault)
