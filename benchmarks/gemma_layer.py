"""Times the `gemma` package's own layer of experts, with `accelerate` and without.

It has the sizes of Gemma 4 26B, and needs only Flax and `pip install --no-deps gemma`.
"""

import argparse
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled

import jax_halfops as ho
from benchmarks.harness import record, timing
from benchmarks.ragged_sweep import agree
from benchmarks.report import gemma_table, is_slower
from jax_halfops._cli.wall_time import microseconds

WIDTH, HIDDEN, EXPERTS, CHOICES = 2816, 704, 128, 8
_MATRICES = "gating_einsum", "linear"


@functools.cache
def layer() -> Any:
    module = importlib.import_module("gemma.gm.nn.gemma4._moe")
    return module.MoERagged(WIDTH, HIDDEN, EXPERTS, CHOICES)


class Case(NamedTuple):
    tokens: int
    trains: bool
    dtype: str  # Of the experts. The router stays float32, so that no tie changes a choice.

    @property
    def name(self) -> str:
        work = f"train on {self.tokens:,} tokens" if self.trains else "decode one token"
        return f"{work}, {self.dtype} experts"

    def draw_tokens(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (1, self.tokens, WIDTH), jnp.bfloat16)

    def draw_params(self) -> Any:
        params = layer().init(jax.random.key(0), jnp.zeros((1, 1, WIDTH)))["params"]
        matrices = {name: params[name] for name in _MATRICES}
        return params | jax.tree.map(lambda w: w.astype(self.dtype), matrices)

    def run(self, x: jax.Array, params: Any) -> tuple[list[jax.Array], Any]:
        """What is checked, and the other gradients."""
        y, pullback = jax.vjp(lambda x, params: layer().apply({"params": params}, x), x, params)
        if not self.trains:
            return [y], None
        dx, gradients = pullback(x.astype(y.dtype))
        return [y, dx, *(gradients.pop(name)["w"] for name in _MATRICES)], gradients


CASES = [
    Case(tokens, tokens > 1, dtype) for dtype in ("bfloat16", "float32") for tokens in (1, 1024)
]


def _compiled(case: Case, inputs: Any, is_accelerated: bool) -> Compiled:
    ho.accelerate(is_accelerated)
    return jax.jit(case.run).lower(*inputs).compile()


def _measure(case: Case) -> record.Result | None:
    """None if the switch changes the results."""
    params = jax.jit(case.draw_params)()
    sets = timing.input_sets(lambda key: [case.draw_tokens(key), params], shares=True)
    calls = {name: _compiled(case, sets[0], name == "switch") for name in ("jax", "switch")}
    if not agree(calls["switch"](*sets[0])[0], calls["jax"](*sets[0])[0]):
        return None
    return {
        "case": case.name,
        "us": {name: round(timing.time_jax(x, sets).us, 2) for name, x in calls.items()},
        "wall_us": {name: round(microseconds(x, sets[0]), 1) for name, x in calls.items()},
        "scratch_bytes": {
            name: x.memory_analysis().temp_size_in_bytes for name, x in calls.items()
        },
    }


def main(argv: list[str] | None = None) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemma_layer", description=__doc__)
    record.add_arguments(parser)
    arguments = parser.parse_args(argv)
    if jax.default_backend() != "gpu":
        return "this benchmark needs an NVIDIA GPU"
    if not importlib.util.find_spec("gemma"):
        return 'this benchmark needs Python 3.12 and `pip install --no-deps "gemma>=4"`'

    log, failures = record.Log(arguments.output, arguments.resume), []
    log.plan(case.name for case in CASES)
    for case in (case for case in CASES if log.needs(case.name)):
        if (result := _measure(case)) is None:
            failures.append(f"wrong results: {case.name}")
            continue
        log.add(result, ["ragged", "top_k"], gemma=importlib.metadata.version("gemma"))
        if is_slower(result["us"]["switch"], result["us"]["jax"]):
            failures.append(f"slower with the switch: {case.name}")
    print(gemma_table(log.results))
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
