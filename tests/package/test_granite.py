"""The Granite example against Transformers, and its real experts against float64."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import wide
from safetensors.numpy import load_file
from scipy import special

import jax_halfops as ho
from examples import granite
from package import granite_extract, granite_reference

FORMATS = [None, "int8", "fp8", "int4", "mxfp4"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    granite_reference.write_tiny(folder := tmp_path_factory.mktemp("granite"))
    return str(folder)


@pytest.fixture(scope="module")
def real(published):
    return published(granite.MODEL, "JAX_HALFOPS_TEST_GRANITE")


def recorded(name):
    arrays = np.load(granite_reference.RECORDED)
    return (arrays[f"{name}.{key}"] for key in ("prompt", "answer", "logits"))


def logits_along(checkpoint, dtype, prompt, answer):
    config, weights = checkpoint.config, granite.load(checkpoint, dtype)
    with jax.default_matmul_precision("highest"):
        logits, caches = granite.read_prompt(config, weights, list(prompt), len(answer))
        steps = [logits]
        for position, token in enumerate(answer[:-1], len(prompt)):
            logits, caches = granite.forward(
                config, weights, np.int32([token]), caches, position, 0
            )
            steps.append(logits)
    return np.concatenate(steps)


@pytest.mark.parametrize("chunk", [8, 256])
def test_a_tiny_models_logits_are_those_of_transformers(tiny, chunk, monkeypatch):
    monkeypatch.setattr(granite, "CHUNK", chunk)
    prompt, answer, expected = recorded("tiny")
    logits = logits_along(granite.Checkpoint(tiny), np.float32, prompt, answer)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_the_published_models_prompt_and_logits_are_those_of_transformers(real):
    checkpoint, (prompt, answer, expected) = granite.Checkpoint(real), recorded("published")
    assert checkpoint.tokenizer.encode(granite.chat(granite_reference.QUESTION)).ids == [*prompt]
    logits = logits_along(checkpoint, np.float32, prompt, answer)
    np.testing.assert_allclose(logits[:, :: granite_reference.STRIDE], expected, atol=1e-3)
    np.testing.assert_array_equal(logits.argmax(1), answer)


def test_the_published_model_answers_in_4_bits(real, capsys):
    options = "--quantize", "mxfp4", "--temperature", "0", "--tokens", "12", "--model", real
    granite.main(["What is the capital of France?", *options])
    answer, notes = capsys.readouterr()
    assert "Paris" in answer
    assert "the weights take 0.90 GB" in notes


def test_greedy_tokens_are_those_of_transformers_and_stop_at_the_end_of_the_text(tiny):
    checkpoint, (prompt, answer, _) = granite.Checkpoint(tiny), recorded("tiny")
    weights, end = granite.load(checkpoint, np.float32), int(answer[3])

    def tokens(config):
        arguments = weights, jax.random.key(0), list(prompt), len(answer)
        with jax.default_matmul_precision("highest"):
            return list(granite.generate(config, *arguments, temperature=0.0))

    assert tokens(checkpoint.config) == [*answer]
    assert tokens(checkpoint.config._replace(eos_token_id=end)) == [
        *answer[: [*answer].index(end) + 1]
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_it_shows_progress_and_ends_with_speed_and_memory(tiny, format, capsys, monkeypatch):
    formats, moe = set(), ho.moe

    def watched(*operands, **options):
        formats.update(getattr(w, "format", None) for w in operands[3:])
        return moe(*operands, **options)

    monkeypatch.setattr(ho, "moe", watched)
    flags = ["--quantize", format] if format else []
    granite.main([f"Is {format} small?", "--tokens", "5", "--model", tiny, *flags])
    notes = capsys.readouterr().err
    assert formats == {format}
    assert "loading layer 1 of 2\rloading layer 2 of 2\n" in notes
    assert re.search(r"\n5 tokens, \d+\.\d a second; the weights take 0\.00 GB\n$", notes)


def test_each_sampling_flag_reaches_the_sampler(tiny, capsys, monkeypatch):
    def answer(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
        granite.main(["-", "--tokens", "20", "--model", tiny, *flags])
        return capsys.readouterr().out

    greedy = answer("--temperature", "0")
    assert answer("--top-p", "0") == greedy
    assert len({greedy, answer(), answer("--seed", "-1")}) == 3


def test_one_token_gives_no_speed(tiny, capsys):
    granite.main(["Hello", "--tokens", "1", "--model", tiny])
    assert "\n1 token; the weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        ([" \n"], "the prompt is empty"),
        (["caf\udce9"], "not UTF-8"),
        (["word " * 100], "tokens and the answer's 256 exceed the model's 400; shorten"),
        (["Hi", "--tokens", "0"], "at least 1"),
        (["Hi", "--top-p", "90"], "top_p must be from 0 to 1, got 90"),
        (["Hi", "--model", "./missing"], "found no config.json or tokenizer.json or model.safe"),
        (["Hi", "--model", "nobody/nothing"], "(no such repository); connect to the hub"),
        (["Hi", "--model", "dense"], "its model_type is granite, not granitemoe"),
        (["Hi", "--model", "cut"], "cannot load cut"),
    ],
)
def test_bad_input_is_named_before_any_weights_load(
    tiny, arguments, message, tmp_path, monkeypatch, capsys
):
    def hub(*_, **__):
        raise OSError("no such repository")

    monkeypatch.setattr(granite, "snapshot_download", hub)
    monkeypatch.chdir(tmp_path)
    Path(shutil.copytree(tiny, "dense"), "config.json").write_text(
        json.dumps({"model_type": "granite"})
    )
    os.truncate(Path(shutil.copytree(tiny, "cut"), "model.safetensors"), 10_000)
    with pytest.raises(SystemExit):
        granite.main(["--model", tiny, *arguments])
    notes = capsys.readouterr().err
    assert message in notes
    assert "loading" not in notes


@pytest.fixture(scope="module")
def extract(published, tmp_path_factory):
    if folder := os.environ.get("JAX_HALFOPS_TEST_GRANITE_EXTRACT"):
        return Path(folder)
    model = published(granite.MODEL, "JAX_HALFOPS_TEST_GRANITE")
    granite_extract.write(folder := tmp_path_factory.mktemp("extract"), model)
    return folder


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("index", granite_extract.LAYERS)
def test_real_experts_are_right_on_real_activations(extract, index, format, implementation):
    """Real activations have outliers, which random ones lack. The counts take different kernels."""
    arrays = load_file(extract / f"layer_{index}.safetensors")
    x, experts, weights = (arrays[name] for name in ("x", "experts", "weights"))
    matrices = [ho.quantize(w, format) if format else w for w in (arrays["w_in"], arrays["w_out"])]
    w_in, w_out = (wide(w.dequantize(jnp.float32) if format else w) for w in matrices)
    gate, up = np.split(wide(x) @ w_in.mT, 2, -1)
    shares = np.stack([(weights * (experts == e)).sum(1) for e in range(len(w_in))])
    expected = (shares[..., None] * ((gate * special.expit(gate) * up) @ w_out.mT)).sum(0)
    first = (experts >= 0).sum(1).argmax()
    for some in slice(first, first + 1), slice(16), slice(None):
        routing = experts[some], weights[some]
        y = ho.moe(x[some], *routing, *matrices, transpose=True, implementation=implementation)
        errors, sizes = (
            np.linalg.norm(z, axis=1) for z in (wide(y) - expected[some], expected[some])
        )
        assert sizes.any()
        assert (errors <= 2**-6 * sizes).all(), (errors / sizes).max(where=sizes > 0, initial=0)
