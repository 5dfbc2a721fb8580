"""`python -m benchmarks.wall_clock`."""

import functools
import importlib
import json
from types import SimpleNamespace

import jax
import pytest
from lowering import lowered, needs_kernels, targets


@pytest.fixture
def wall_clock():
    """Imported late, so that collecting other tests does not load Flax."""
    return importlib.import_module("benchmarks.wall_clock")


def test_the_benchmark_writes_both_times(wall_clock, tmp_path):
    path = tmp_path / "times.json"
    assert wall_clock.main(["tiny top_k", "--seconds", "0", "--output", str(path)]) is None
    results = json.loads(path.read_text("utf-8"))["results"]
    assert [each["case"] for each in results] == ["tiny top_k, jitted", "tiny top_k, eager"]
    assert all(each["us"]["ours"] > 0 and each["us"]["jax"] > 0 for each in results)


def test_the_benchmark_refuses_to_time_a_wrong_result(wall_clock, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_halfops.fast_gelu", jax.nn.relu)
    path = tmp_path / "times.json"
    assert "differ" in wall_clock.main(["tiny fast_gelu", "--output", str(path)])
    assert json.loads(path.read_text("utf-8"))["results"] == []


@pytest.fixture
def models(wall_clock, monkeypatch):
    """The benchmark's models, at a size for a CPU."""
    models = wall_clock.models
    sizes = {"batch": 2, "tokens": 16, "layers": 2, "width": 64, "heads": 2}
    routes = {"vocabulary": 50, "experts": 4, "experts_per_token": 2}
    monkeypatch.setattr(models, "Mixture", functools.partial(models.Mixture, **sizes, **routes))
    monkeypatch.setattr(models, "Encoder", functools.partial(models.Encoder, **sizes))
    with jax.numpy_dtype_promotion("standard"):  # For Optax.
        yield models


@pytest.mark.usefixtures("models")
def test_a_training_step_agrees_with_the_stock_one_and_gives_its_memory(wall_clock, tmp_path):
    path = tmp_path / "times.json"
    cases = "moe", "three ops", "ViT"
    assert wall_clock.main([*cases, "--seconds", "0", "--output", str(path)]) is None
    results = json.loads(path.read_text("utf-8"))["results"]
    weights = 2 * 4 * 64 * 64 * 4  # Attention's alone, in float32.
    assert [x > 6 * weights for each in results for x in each["peak_bytes"].values()] == [True] * 6


@pytest.mark.usefixtures("models")
def test_a_wrong_gradient_fails_a_training_step(wall_clock, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_halfops.fast_gelu", lambda x, bias: jax.lax.stop_gradient(x))
    assert "differ" in wall_clock.main(["ViT", "--output", str(tmp_path / "times.json")])


@needs_kernels
def test_the_switch_reaches_our_version_alone(wall_clock, models, monkeypatch):
    def for_the_gpu(function):
        return SimpleNamespace(lower=functools.partial(lowered, function))

    program = next(wall_clock.programs.training(models.Mixture(), models.Encoder()))
    monkeypatch.setattr(wall_clock, "jax", SimpleNamespace(jit=for_the_gpu))
    _, (ours, stock) = wall_clock.lower(program)
    assert any("top_k" in name for name in targets(ours))
    assert not targets(stock)
