"""`python -m jax_halfops`."""

import importlib.util
import os
import subprocess
import sys

import jax
import pytest

import jax_halfops as ho
from jax_halfops.__main__ import main


def test_it_names_the_implementation_and_passes_each_op():
    done = subprocess.run([sys.executable, "-m", "jax_halfops"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    live = "native" if jax.default_backend() == "gpu" else "XLA, because the kernels need"
    assert f"implementation: {live}" in done.stdout
    passed = [line.split()[0] for line in done.stdout.splitlines() if " ok " in line]
    assert passed == ["top_k", "fast_gelu", "batched_dot", "dense", "moe", "experts", "sample"]
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]")
def test_it_does_not_advise_installing_what_is_installed():
    script = "import jax_halfops._cli.self_check as s; s._trials = lambda batch: []; s.run()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": ""}
    environment.pop("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", None)
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "found no GPU" in output
    assert "pip install" not in output


@pytest.mark.parametrize(
    ("op", "spoil"),
    [
        ("top_k", lambda results: (results[0], results[1].at[-1, -1].add(1))),
        ("fast_gelu", lambda y: y * 1.02),
        ("batched_dot", lambda d: d.at[-1, -1, -1].add(0.25)),
        ("dense", lambda y: y * 1.04),
        ("moe", lambda y: y * 1.02),
        ("combine", lambda y: y * 1.02),
        ("sample", lambda tokens: tokens + 1),
    ],
)
def test_a_wrong_result_makes_it_fail(op, spoil, monkeypatch, capsys):
    real = getattr(ho, op)
    monkeypatch.setattr(ho, op, lambda *args, **kwargs: spoil(real(*args, **kwargs)))
    monkeypatch.setattr("jax_halfops._cli.wall_time.microseconds", lambda *_: 0)
    assert main([]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "WRONG" in line] == [
        op.replace("combine", "experts")
    ]
