"""`python -m benchmarks.wall_clock`."""

import functools
import importlib
import json
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from lowering import lowered, needs_cuda_build, needs_kernels, targets
from sharding.cases import four_h100s, needs_cuda_compiler

import jax_halfops as ho
from benchmarks.cases import gpt_oss, qwen


@pytest.fixture
def wall_clock(monkeypatch):
    """Imported late, so that collecting other tests does not load Flax."""
    monkeypatch.setattr("os.environ", os.environ.copy())  # It sets JAX's share of the memory.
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
    cases = "16 tokens, moe", "16 tokens, three ops", "ViT"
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


@pytest.fixture
def _small_models(monkeypatch):
    sizes = {"layers": 2, "width": 64, "heads": 4, "key_heads": 2, "head_width": 16}
    sizes |= {"vocabulary": 50, "experts": 8, "experts_per_token": 2}
    decoder = functools.partial(gpt_oss.Model, **sizes, cache_lengths=(2, 4), steps=3)
    monkeypatch.setattr(gpt_oss, "Model", decoder)
    trained = functools.partial(qwen.Model, **sizes, batch=2, tokens=32, hidden=32)
    monkeypatch.setattr(qwen, "Model", trained)
    with jax.numpy_dtype_promotion("standard"):  # For JAX's attention.
        yield


@pytest.mark.usefixtures("_small_models")
def test_the_large_models_agree_with_plain_jax_whose_fastest_form_counts(wall_clock, tmp_path):
    path = tmp_path / "times.json"
    cases = "MXFP4 at batch 32", "Qwen3"
    assert wall_clock.main([*cases, "--seconds", "0", "--output", str(path)]) is None
    decoding, *training = json.loads(path.read_text("utf-8"))["results"]
    assert decoding["stock_us"].keys() == gpt_oss.STOCK.keys()
    assert decoding["us"]["jax"] == min(decoding["stock_us"].values())
    assert [min(x["peak_bytes"].values()) > 0 for x in (decoding, *training)] == [True] * 4


@pytest.mark.usefixtures("_small_models")
@pytest.mark.parametrize("case", ["MXFP4 at batch 1", "2 x 32 tokens, moe"])
def test_a_wrong_expert_fails_a_large_model(wall_clock, case, tmp_path, monkeypatch):
    def wrong(x, experts, *rest, moe=ho.moe, **options):
        return moe(x, experts ^ 1, *rest, **options)

    monkeypatch.setattr(ho, "moe", wrong)
    assert "differ" in wall_clock.main([case, "--output", str(tmp_path / "times.json")])


@pytest.mark.parametrize("skew", [0, 1, 100])
def test_the_padded_tiles_drop_no_token(skew):
    rng = np.random.default_rng(0)
    x, logits, w_in, w_out = (
        rng.standard_normal(shape, np.float32) for shape in [(37, 8), (37, 6), (6, 8, 8), (6, 4, 8)]
    )
    operands = x, logits + skew * np.arange(6, dtype=np.float32), 2, w_in, w_out
    with jax.default_matmul_precision("highest"):
        ours, tiled = (
            jax.jit(f, static_argnums=2)(*operands) for f in (qwen.fused, qwen.padded_tiles)
        )
    np.testing.assert_allclose(tiled, ours, rtol=1e-4, atol=1e-4)


@needs_cuda_compiler
@needs_cuda_build
def test_decoding_copies_no_expert_and_all_its_layers_fit_an_h100(wall_clock):
    def size(model):
        types = jax.eval_shape(functools.partial(gpt_oss.inputs, model, 1))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(types))

    program = next(wall_clock.programs.decoding(gpt_oss.Model(layers=2)))
    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], ("x",)), jax.P())
    types = jax.tree.map(lambda x: x.update(sharding=one), jax.eval_shape(program.inputs))
    scratch = jax.jit(program.ours).lower(*types).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 3 * 2880**2 // 2  # One expert's codes.
    assert size(gpt_oss.Model()) < 70e9
