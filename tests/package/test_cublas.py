"""cuBLAS is found at run time, and without it only the products that need it change."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from lowering import needs_cuda_build

pytestmark = needs_cuda_build

FUNCTIONS = re.findall(
    r"X\((cublas\w+)\)", (Path(__file__).parents[2] / "csrc/blas/cuda_library.h").read_text()
)

LOWER = """
import json, re, warnings
import jax, jax.numpy as jnp
import jax_halfops as ho

def targets(function, *shapes):
    operands = [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]
    try:
        text = jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    except RuntimeError as error:
        return str(error)
    return re.findall(r"custom_call @jax_halfops_(\\w+)_v", text)

big, small = [(4096, 4096)] * 2, [(20000, 8, 8)] * 2
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    report = {
        "top_k": targets(lambda x: ho.top_k(x, 2), (4, 100)),
        "small": targets(lambda *x: ho.batched_dot(*x, implementation="native"), *small),
        "big": targets(ho.batched_dot, *big),
        "odd": targets(ho.batched_dot, (4099, 4099), (4099, 4099)),
        "native": targets(lambda *x: ho.batched_dot(*x, implementation="native"), *big),
        "dense": targets(lambda *x: ho.dense(*x, activation="gelu"), (2**16, 512), (512, 4096)),
    }
print(json.dumps(report | {"warnings": [str(x.message) for x in caught]}))
"""

RUN = """
import jax, numpy as np
import jax_halfops as ho

a, b = np.random.default_rng(0).integers(-2, 3, (2, 4096, 4096)).astype(np.float16)
d = ho.batched_dot(a, b, preferred_element_type="float32")
assert (d[:64] == a[:64].astype(np.float32) @ b.astype(np.float32)).all()
print("exact", flush=True)
results = [jax.ShapeDtypeStruct((1, 8, 8), np.float16), jax.ShapeDtypeStruct((1 << 20,), np.uint8)]
x, bias = np.ones((1, 8, 8), np.float16), np.ones((1, 1, 8), np.float16)
jax.block_until_ready(jax.ffi.ffi_call("jax_halfops_gelu_dot_v1", results)(x, x, bias))
"""


def install_cuda_12(folder, version=120804, functions=FUNCTIONS):
    """JAX's plugin, and a cuBLAS that knows only its version."""
    (folder / "jax_cuda12_plugin.py").touch()
    libraries = folder / "nvidia/cublas/lib"
    libraries.mkdir(parents=True)
    source = "".join(f"long {name}() {{ return {version}; }}" for name in functions)
    for name in ("libcublasLt.so.12", "libcublas.so.12"):
        command = ["c++", "-shared", "-fPIC", "-x", "c", "-", "-o", libraries / name]
        subprocess.run(command, input=source, text=True, check=True)
    return libraries


def run(script, folder, platforms="cpu"):
    path = os.pathsep.join([str(folder), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": platforms}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def lower(folder):
    done = run(LOWER, folder)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["top_k"], report["small"]) == (["top_k"], ["small_dot"])
    return report


def test_a_cuda_12_jax_gets_every_kernel(tmp_path):
    install_cuda_12(tmp_path)
    report = lower(tmp_path)
    assert report["big"] == report["native"] == ["dot"]
    assert "resize" in report["odd"]
    assert report["dense"] == ["gelu_dot"]
    assert not report["warnings"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: (install_cuda_12(x) / "libcublas.so.12").write_text(""), "file too short"),
        (lambda x: install_cuda_12(x, version=120803), r"older than 12\.8\.4"),
        (lambda x: install_cuda_12(x, functions=FUNCTIONS[1:]), f"lacks {FUNCTIONS[0]}"),
    ],
    ids=["broken", "old", "incomplete"],
)
def test_an_unfit_cublas_leaves_only_its_products_to_xla(tmp_path, spoil, cause):
    spoil(tmp_path)
    report = lower(tmp_path)
    assert report["big"] == report["odd"] == []
    assert report["dense"] == ["gelu"]
    reason = f'cuBLAS 12 .*{cause}.*pip install "nvidia-cublas-cu12>=12.8.4"'
    assert re.search(f"batched_dot: implementation='native' cannot run: {reason}", report["native"])
    (warning,) = report["warnings"]
    assert re.search(f"some products through plain XLA: {reason}", warning)


@pytest.mark.gpu
def test_without_cublas_products_are_right_and_its_custom_calls_raise(tmp_path):
    install_cuda_12(tmp_path, version=120803)
    done = run(RUN, tmp_path, platforms="cuda")
    assert done.stdout == "exact\n", done.stderr
    assert re.search("this program needs cuBLAS .*older than", done.stderr)
