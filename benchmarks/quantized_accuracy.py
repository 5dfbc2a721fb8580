"""Measures what each format costs a real mixture of experts. It needs no GPU, and downloads 2.7 GB.

Only the experts' matrices are rounded, by `ho.quantize`. Everything else is float32, so they alone
make the difference. The text is the start of a chapter of Python's manual, from `pydoc`.
"""

import argparse
import functools
import json
import platform
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from benchmarks.harness import record

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_TOPIC, _TOKENS = "specialnames", 2048
_FORMATS = {
    "int8, by rows": ("int8", None),
    "fp8, in blocks of 128 x 128": ("fp8", None),
    "int4, in groups of 32": ("int4", 32),
    "int4, in groups of 128": ("int4", 128),
    "mxfp4": ("mxfp4", None),
}
_EXPERTS = "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"

Arrays = dict[str, Any]


def _normed(config: Arrays, x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * gain


def _rotated(config: Arrays, x: jax.Array) -> jax.Array:
    tokens, _, width = x.shape
    speeds = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(tokens), speeds)[:, None]
    (a, b), cos, sin = jnp.split(x, 2, -1), np.cos(angles), np.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _layer(config: Arrays, x: jax.Array, w: Arrays) -> jax.Array:
    h = _normed(config, x, w["input_layernorm"])
    head = config["hidden_size"] // config["num_attention_heads"]
    q, k, v = ((h @ w[f"self_attn.{name}_proj"].T).reshape(len(x), -1, head) for name in "qkv")
    options = {"scale": config["attention_multiplier"], "is_causal": True}
    mixed = jax.nn.dot_product_attention(_rotated(config, q), _rotated(config, k), v, **options)
    x += config["residual_multiplier"] * mixed.reshape(x.shape) @ w["self_attn.o_proj"].T
    h = _normed(config, x, w["post_attention_layernorm"])
    logits = h @ w["block_sparse_moe.router.layer"].T
    scores, experts = ho.top_k(logits, config["num_experts_per_tok"])
    y = ho.moe(h, experts, jax.nn.softmax(scores), *(w[name] for name in _EXPERTS), transpose=True)
    return x + config["residual_multiplier"] * y


@jax.jit
def _squares(q: ho.Quantized, w: jax.Array) -> jax.Array:
    return jnp.array([((q.dequantize() - w) ** 2).sum(), (w**2).sum()])


def _measure(folder: Path) -> list[record.Result]:
    from safetensors import safe_open
    from tokenizers import Tokenizer

    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = np.array(tokenizer.encode(" ".join(topics[_TOPIC].split())).ids[: _TOKENS + 1])
    file = safe_open(folder / "model.safetensors", "numpy")

    def load(prefix: str) -> Arrays:
        names = (name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118
        return {
            x.removeprefix(prefix).removesuffix(".weight"): jnp.asarray(file.get_tensor(x), "f4")
            for x in names
        }

    (embedding,), (gain,) = load("model.embed_tokens").values(), load("model.norm").values()
    states = dict.fromkeys(
        [None, *_FORMATS], config["embedding_multiplier"] * embedding[tokens[:-1]]
    )
    squares, bits = {name: np.zeros(2) for name in _FORMATS}, {}
    layer = jax.jit(functools.partial(_layer, config))
    for i in range(config["num_hidden_layers"]):
        w = load(f"model.layers.{i}.")
        states[None] = layer(states[None], w)
        for name, (format, group) in _FORMATS.items():
            q = {each: ho.quantize(w[each], format, group=group) for each in _EXPERTS}
            states[name] = layer(states[name], w | q)
            squares[name] += sum(np.asarray(_squares(q[each], w[each])) for each in q)
            bits[name] = 8 * sum(x.nbytes for x in jax.tree.leaves(q)) / sum(w[x].size for x in q)

    def predicted(x: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(_normed(config, x, gain) @ embedding.T / config["logits_scaling"])

    def result(name: str | None) -> record.Result:
        ours, (errors, total) = predicted(states[name]), squares.get(name, (0, 1))
        figures = {
            "bits": bits.get(name, 16),
            "weight_error": (errors / total) ** 0.5,
            "divergence": (jnp.exp(exact) * (exact - ours)).sum(1).mean(),
            "same_best_token": (ours.argmax(1) == exact.argmax(1)).mean(),
            "perplexity": jnp.exp(-ours[np.arange(len(ours)), tokens[1:]].mean()),
        }
        return {"case": name or "bfloat16, as published"} | {
            key: float(f"{float(x):.4g}") for key, x in figures.items()
        }

    exact = predicted(states[None])
    return list(map(result, states))


def main(argv: list[str] | None = None) -> None:
    from huggingface_hub import snapshot_download

    prog = "python -m benchmarks.quantized_accuracy"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args(argv)
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    with jax.default_matmul_precision("highest"):
        results = _measure(Path(snapshot_download(MODEL, allow_patterns=files)))
    print(*results, sep="\n")
    if arguments.output:
        conditions = {"model": MODEL, "tokens": _TOKENS, "python": platform.python_version()}
        record.save(arguments.output, results, [], **conditions)


if __name__ == "__main__":
    sys.exit(main())
