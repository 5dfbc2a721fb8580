"""A computation that is on no GPU is told the true cause, and its cure."""

import jax
import numpy as np
import pytest
from jaxlib.version import __version__ as jaxlib_version
from lowering import lowered

import jax_halfops as ho
from jax_halfops._core import cublas, extension


@pytest.mark.parametrize(
    ("machine", "cure"),
    [
        ({"plugin": None}, r'no CUDA plugin.*pip install "jax\[cuda13\]"'),
        ({}, "plugin is installed but found no GPU.*nvidia-smi.*580"),
        ({"cuda": 12}, "found no GPU.*nvidia-smi.*525"),
        ({"plugin": "0.9.0"}, r'plugin is version 0\.9\.0.*pip install "jax\[cuda13\]>=0\.10"'),
        ({"platforms": "cpu"}, "JAX_PLATFORMS=cpu .*unset"),
        ({"platforms": "cuda,cpu"}, "found no GPU"),
        ({"gpu": True}, "JAX has a GPU.*jax.device_put"),
        ({"plugin": None, "build": "rocm"}, "no AMD GPU.*rocminfo"),
    ],
)
def test_the_error_of_native_gives_the_cure(machine, cure, monkeypatch, request):
    def devices(backend=None, real=jax.devices):
        if backend == "gpu" and not machine.get("gpu"):
            raise RuntimeError("Unknown backend: 'gpu' requested")
        return real()

    jax.devices()  # Starts the backends, so that the setting below changes only the message.
    platforms = jax.config.jax_platforms
    request.addfinalizer(lambda: jax.config.update("jax_platforms", platforms))
    jax.config.update("jax_platforms", machine.get("platforms"))
    monkeypatch.setattr(jax, "devices", devices)
    monkeypatch.setattr(cublas, "MAJOR", machine.get("cuda", 13))
    monkeypatch.setattr(extension, "PLATFORM", machine.get("build", "cuda"))
    monkeypatch.setattr(extension, "_plugin_version", lambda: machine.get("plugin", jaxlib_version))
    x = np.ones(4, np.float16)
    with pytest.raises(RuntimeError, match=f"top_k: .*the kernels need .*{cure}") as caught:
        lowered(lambda x: ho.top_k(x, 2, implementation="native"), x, platform="cpu")
    assert ("pip install" in str(caught.value)) == ("pip install" in cure)
