"""The examples, as users run them, against references that share no code with them."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_halfops as ho
from benchmarks.cases import stock
from package import gpt2_reference, minilm_reference
from package.minilm_reference import TEXTS

ROOT = Path(__file__).resolve().parents[2]


def example(name):
    """Imported late, so that collecting other tests does not load Flax."""
    return importlib.import_module(f"examples.{name}")


@pytest.fixture(scope="module")
def search():
    return example("search")


@pytest.fixture(scope="module")
def model(search, published):
    return published(search.MODEL, "JAX_HALFOPS_TEST_MODEL")


@pytest.fixture
def reference(search, model):
    recorded = np.load(minilm_reference.RECORDED)
    if model == search.MODEL:
        np.testing.assert_allclose(recorded, minilm_reference.computed(), atol=1e-5)
    return recorded


def test_embeddings_match_the_float32_model(search, model, reference, monkeypatch):
    monkeypatch.setattr(search, "BATCH", 4)  # Two batches, of different lengths.
    ours = search.embed(*search.load(model), TEXTS)
    assert ours.dtype == jnp.float16
    ours = np.asarray(ours, np.float64)
    norms = np.linalg.norm(ours, axis=-1)
    np.testing.assert_allclose(norms, 1, atol=1e-3)
    assert ((ours * reference).sum(-1) / norms).min() >= 0.999


def test_search_finds_a_paragraph_that_shares_no_word_with_the_question(
    search, model, tmp_path, capsys
):
    path = tmp_path / "notes.txt"
    path.write_text("\n" + "\n \n".join(TEXTS[:3]), "utf-8-sig", newline="\r\n")
    search.main(["making bread", "-k", "9", str(path), "--model", model])
    hits = capsys.readouterr().out.strip().split("\n\n")
    assert len(hits) == 3
    assert hits[0].endswith(f"{path}:7\n{TEXTS[2]}")
    assert any(hit.endswith(f"{path}:4\n{TEXTS[1]}") for hit in hits)


def test_search_reads_our_docs_by_default(model):
    command = [sys.executable, ROOT / "examples/search.py", "does it work on a Radeon?"]
    environment = os.environ | {
        "PYTHONPATH": str(Path(ho.__file__).parents[1]),
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",  # Tuning for each length is most of the time.
    }
    output = subprocess.check_output([*command, "--model", model], text=True, env=environment)
    assert output.count(str(ROOT / "docs")) == 3
    assert "AMD" in output


@pytest.mark.parametrize("separator", ["\n", " ", ""], ids=["lines", "words", "letters"])
def test_a_text_with_no_blank_line_is_searched_to_its_end(search, separator, tmp_path):
    path, words = tmp_path / "notes.txt", [f"w{i:04}" for i in range(1000)]
    path.write_text(separator.join(words), "utf-8")
    places, pieces = zip(*search.passages(path), strict=True)
    assert separator.join(pieces) == separator.join(words)
    assert 500 < max(map(len, pieces)) <= 601
    line = words.index(pieces[-1][:5]) + 1 if separator == "\n" else 1
    assert places[-1] == f"{path}:{line}"


@pytest.mark.parametrize("block", [1, 7, 600, 1001, 5000])
def test_the_passages_do_not_depend_on_where_a_block_ends(search, block, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "notes.txt"
    kinds = ["word ", "é" * 700, "\n", "\n \n", "\n" * 1200, " " * 1200]
    path.write_text(
        "".join(rng.choice(kinds, 2000, p=[0.9, 0.005, 0.08, 0.01, 0.0025, 0.0025])), "utf-8"
    )
    whole = list(search.passages(path))
    assert "".join("".join(x for _, x in whole).split()) == "".join(path.read_text("utf-8").split())
    monkeypatch.setattr(search, "BLOCK", block)
    assert list(search.passages(path)) == whole


def test_reading_a_file_takes_memory_for_a_block_of_it(search, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "BLOCK", 10_000)
    path = tmp_path / "long.txt"
    path.write_text("word " * 10**6, "utf-8")
    tracemalloc.start()
    count = sum(1 for _ in search.passages(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count > 8000
    assert peak < 10**6


def test_a_search_in_parts_finds_what_one_over_the_whole_does(search, model, monkeypatch):
    def hits():
        return search.search("making bread", ((str(i), x) for i, x in enumerate(TEXTS)), 3, model)

    monkeypatch.setattr(search, "BATCH", 1)  # A passage's vector then depends on no other.
    cosines, whole = zip(*hits(), strict=True)
    monkeypatch.setattr(search, "PART", 2)
    assert hits() == list(zip((pytest.approx(x, abs=1e-5) for x in cosines), whole, strict=True))


def test_cosines_that_tie_in_float16_are_told_apart(search):
    index = np.float16([[1, 2**-14], [1, 2**-13], [1, 0]])
    cosines, rows = search.nearest(np.float16([[1, 1]]), index, 3)
    assert rows.tolist() == [[1, 0, 2]]
    assert cosines.tolist() == [[1 + 2**-13, 1 + 2**-14, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt"),
        (["blank.txt"], "hold no text"),
        (["."], "directory"),
        (["wide.txt"], "wide.txt is not UTF-8"),
        (["-k", "0"], "at least 1"),
        (["utf-16-le.txt"], "utf-16-le.txt is not UTF-8 text (it holds NUL"),
        (["utf-16-be.txt"], "utf-16-be.txt is not UTF-8 text (it holds NUL"),
        (["utf-32-le.txt"], "utf-32-le.txt is not UTF-8 text (it holds NUL"),
        ([__file__, "--model", "."], "lacks model.safetensors and tokenizer.json"),
        ([__file__, "--model", "half"], "half lacks tokenizer.json"),
        ([__file__, "--model", "./missing"], "./missing is not a folder"),
        ([__file__, "--model", "/no/such/model"], "/no/such/model is not a folder"),
        ([__file__, "--model", "half/model.safetensors"], "model.safetensors is not a folder"),
        ([__file__, "--model", "models/missing"], "models/missing is not a folder"),
        ([__file__, "--model", "damaged"], "cannot read the model in damaged"),
    ],
)
def test_search_names_bad_input(search, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("blank.txt").write_text(" \n\n", "utf-8")
    Path("wide.txt").write_text("text", "utf-16")
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le"):  # These write no byte order mark.
        Path(f"{encoding}.txt").write_text("text", encoding)
    for name in ("half/model.safetensors", "damaged/model.safetensors", "damaged/tokenizer.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("cut short", "utf-8")

    def hub(name, **_):
        importlib.import_module("huggingface_hub.utils").validate_repo_id(name)
        raise OSError(f"no repository {name}")

    monkeypatch.setattr(search, "snapshot_download", hub)
    with pytest.raises(SystemExit):
        search.main(["question", *arguments])
    error = capsys.readouterr().err.splitlines()[-1]
    assert message in error
    assert "Repo id" not in error


@pytest.fixture(scope="module")
def gpt2(published):
    sampling = example("sampling")
    return sampling.load(published(sampling.MODEL, "JAX_HALFOPS_TEST_GPT2"))


@pytest.fixture
def continued(gpt2, monkeypatch, capsys):
    """What the sampling script prints for these arguments."""
    monkeypatch.setattr(example("sampling"), "load", lambda _: gpt2)

    def run(*arguments):
        example("sampling").main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("prompt", gpt2_reference.PROMPTS, ids=["prose", "code", "unicode"])
def test_gpt2s_greedy_text_is_that_of_transformers(continued, prompt):
    text = json.loads(gpt2_reference.RECORDED.read_bytes())[prompt]
    assert continued(prompt, "--temperature", 0, "--tokens", gpt2_reference.TOKENS) == text + "\n\n"


def test_each_sampling_flag_reaches_the_sampler(continued):
    def texts(*flags):  # With every option given, one compilation serves all.
        return continued("Once", "--tokens", 4, "--samples", 2, "--top-k", 0, "--min-p", 0, *flags)

    greedy = texts("--temperature", 0)
    assert texts("--top-k", 1) == texts("--top-p", 0) == texts("--min-p", 1) == greedy
    assert len({greedy, texts(), texts("--top-k", 10**10), texts("--seed", -1)}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--top-p", "95"], "top_p must be from 0 to 1, got 95"),
        (["--temperature", "nan"], "temperature must be at least 0"),
        (["--samples", "0"], "at least 1"),
        (["--tokens", "1024"], "exceed the model's 1024"),
    ],
)
def test_sampling_names_bad_options(continued, arguments, message, capsys):
    with pytest.raises(SystemExit):
        continued(*arguments)
    assert message in capsys.readouterr().err


def test_sampling_names_a_folder_with_no_model(tmp_path, capsys):
    with pytest.raises(SystemExit):
        example("sampling").main(["--model", str(tmp_path)])
    assert "a folder with its model.safetensors and tokenizer.json" in capsys.readouterr().err


def test_the_training_scripts_loss_falls_and_follows_stock_jax(capsys):
    experts = example("experts")
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        ours = runpy.run_path(experts.__file__, run_name="__main__")["losses"]
        theirs = stock.twin(experts).train()
    assert ours[-1] < ours[0] / 5
    np.testing.assert_allclose(ours[:5], theirs[:5], rtol=0.01)
    # Rounding moves a few tokens to other experts, so later steps agree on average.
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(printed, np.reshape(theirs, (10, 10)).mean(1), rtol=0.03)


def test_only_the_twin_allows_xla_of_our_primitives():
    def program(module):
        return str(module.nearest.trace(x, x, 2).jaxpr)

    x, search = jnp.zeros((4, 8)), example("search")
    assert "halfops" not in program(stock.twin(search))
    assert "halfops" in program(search)
