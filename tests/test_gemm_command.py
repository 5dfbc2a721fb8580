"""`python -m jax_halfops gemm`."""

import json
import subprocess
import sys

import pytest

from jax_halfops import _dot_paths, _dot_types, _gemm_command, _gemm_trial, _native
from jax_halfops.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore:.*never sums in float16")


def gemm(flags):
    return main(f"gemm -m 24 -n 16 -k 40 {flags}".split())


def test_it_runs_from_a_shell():
    command = [sys.executable, "-m", "jax_halfops", "gemm", "-m", "5", "-n", "7", "-k", "9"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    heading, _, row = done.stdout.splitlines()
    assert heading.startswith("1 x (m=5, n=7, k=9)")
    assert row.split()[:4] + row.split()[-1:] == ["float16", "float32", "float16", "NN", "ok"]


def test_it_reports_the_path_and_the_errors(implementation, capsys):
    flags = "--batch 3 --dtype BF16 --transpose-b --alpha 0.5 --beta -2e0 --json"
    assert gemm(f"{flags} --implementation {implementation}") == 0
    report = json.loads(capsys.readouterr().out)
    native = "small" if _dot_paths.SMALL_TARGET in _native.TARGETS else "blas"
    assert report["path"] == {"native": native, "xla": "xla"}[implementation]
    assert (report["dtype"], report["transposes"], report["right"]) == ("bfloat16", "NT", True)
    assert 0 < report["ours"]["error"] <= report["matmul"]["error"] < 0.01


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_overflow_is_valid_json(capsys):
    assert gemm("--alpha 1e6 --json") == 0
    assert json.loads(capsys.readouterr().out)["ours"]["error"] is None


def test_all_covers_the_table_with_progress(monkeypatch, capsys):
    seen, figures = [], {"us": 1, "tflops": 1, "error": 0}
    report = {"path": "xla", "right": True, "ours": figures, "matmul": figures}
    monkeypatch.setattr(_gemm_command, "measure", lambda trial: seen.append(trial) or report)
    assert gemm("--all") == 0
    assert {(x.dtype, x.accumulate, x.result) for x in seen} == set(_dot_types.VALID_TYPES)
    assert len(set(seen)) == 24
    assert "[24/24]" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--accumulate f16", "--dtype f32"])
def test_one_dropped_term_is_a_wrong_result(monkeypatch, capsys, flags):
    def without_a_term(trial, a, b):
        return trial.matmul(a[..., 1:], b[:, 1:])

    monkeypatch.setattr(_gemm_trial.Trial, "ours", without_a_term)
    assert gemm(flags) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--dtype bf16 --accumulate f16", "--dtype f32 --result f16"])
def test_an_invalid_combination_prints_the_table(capsys, flags):
    assert gemm(flags) == 2
    assert _dot_types.TABLE in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["-m 0", "--batch 1.5", "--alpha nan", "--dtype int8"])
def test_a_bad_flag_is_named(capsys, flags):
    with pytest.raises(SystemExit):
        gemm(flags)
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err
