"""Measures what each format costs a real mixture of experts. It needs no GPU, and downloads 2.7 GB.

Only the experts' matrices are rounded, by `ho.quantize`. Everything else is float32, so they alone
make the difference. The text is the start of a chapter of Python's manual, from `pydoc`.
"""

import argparse
import platform
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from benchmarks.harness import record
from examples import granite

_TOPIC, _TOKENS = "specialnames", 2048
_FORMATS = {
    "int8, by rows": ("int8", None),
    "fp8, in blocks of 128 x 128": ("fp8", None),
    "int4, in groups of 32": ("int4", 32),
    "int4, in groups of 128": ("int4", 128),
    "mxfp4": ("mxfp4", None),
}


@jax.jit
def _squares(q: ho.Quantized, w: jax.Array) -> jax.Array:
    return jnp.array([((q.dequantize() - w) ** 2).sum(), (w**2).sum()])


def _measure() -> list[record.Result]:
    """All the formats take each layer in turn, so that only one layer is in memory."""
    checkpoint = granite.Checkpoint()
    config, ends = checkpoint.config, checkpoint.ends(np.float32)
    text = " ".join(topics[_TOPIC].split())
    tokens = np.array(checkpoint.tokenizer.encode(text).ids[: _TOKENS + 1])
    states = dict.fromkeys([None, *_FORMATS], granite.embed(config, ends, tokens[:-1]))
    cache = granite.empty_cache(config, _TOKENS, np.float32)
    squares, bits = {name: np.zeros(2) for name in _FORMATS}, {}
    for i in range(config.num_hidden_layers):
        w = checkpoint.layer(i, np.float32)
        states[None], _ = granite.layer(config, w, states[None], cache, 0)
        for name, format in _FORMATS.items():
            rounded = granite.quantized(w, *format)
            states[name], _ = granite.layer(config, rounded, states[name], cache, 0)
            q = {each: rounded[each] for each in granite.EXPERTS}
            squares[name] += sum(np.asarray(_squares(q[each], w[each])) for each in q)
            bits[name] = 8 * sum(x.nbytes for x in jax.tree.leaves(q)) / sum(w[x].size for x in q)

    def predicted(x: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(granite.predict(config, ends, x))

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
    prog = "python -m benchmarks.quantized_accuracy"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args(argv)
    with jax.default_matmul_precision("highest"):
        results = _measure()
    print(*results, sep="\n")
    if arguments.output:
        conditions = {
            "model": granite.MODEL,
            "tokens": _TOKENS,
            "python": platform.python_version(),
        }
        record.save(arguments.output, results, [], **conditions)


if __name__ == "__main__":
    sys.exit(main())
