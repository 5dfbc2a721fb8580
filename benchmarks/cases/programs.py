"""What `wall_clock` times: whole models, the examples, one layer, and tiny calls."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from benchmarks.cases import OPS, gpt_oss, models, qwen, stock
from examples import experts, sampling, search

TINY_CALL_ALLOWANCE = 1.2
NO_SLOWER = 1.05


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    inputs: Callable[[], tuple[Any, ...]]
    ours: Callable[..., Any]
    # Or several ways to write it, by name. The fastest is then the baseline.
    stock: Callable[..., Any] | Mapping[str, Callable[..., Any]]
    # The most that the results may differ: the norm of the difference over that of stock JAX's.
    tolerance: float
    # The ops that it runs, as `harness/sources.py` names them.
    ops: tuple[str, ...]
    # The most that our time may be, as a share of stock JAX's.
    bar: float = NO_SLOWER
    # For a random program: from its inputs, others on which the two versions must agree.
    settled: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs
    # From the result, the arrays that must agree.
    compared: Callable[[Any], Any] = lambda result: result
    # Whether each version is compiled as one program, whose memory is then known.
    is_whole: bool = False
    # Whether our version is lowered under `ho.accelerate()`.
    is_accelerated: bool = False
    # Whether a whole program needs the GPU's memory to itself.
    is_large: bool = False

    @property
    def stock_versions(self) -> Mapping[str, Callable[..., Any]]:
        return self.stock if isinstance(self.stock, Mapping) else {"jax": self.stock}

    @property
    def sources(self) -> tuple[str, ...]:
        return "programs", *self.ops


def _normal(seed: int, *shape: int, scale: float = 1, mean: float = 0) -> jax.Array:
    """Drawn by NumPy, so that no shape costs a compilation."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return jax.device_put((mean + scale * values).astype(np.float16))


@functools.cache
def _minilm() -> search.Weights:
    """Random weights of the model's shapes: they take the same time, and no download."""
    width, hidden = 384, 1536
    layer = {
        **{f"attention.self.{part}": (width, width) for part in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (hidden, width),
        "output.dense": (width, hidden),
        "output.LayerNorm": (width,),
    }
    shapes = {
        "embeddings.word_embeddings": (30522, width),
        "embeddings.position_embeddings": (512, width),
        "embeddings.token_type_embeddings": (2, width),
        "embeddings.LayerNorm": (width,),
        **{f"encoder.layer.{i}.{x}": layer[x] for i in range(search.LAYERS) for x in layer},
    }
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        mean = float(name.endswith("LayerNorm"))
        weights[f"{name}.weight"] = _normal(2 * seed, *shape, scale=0.05, mean=mean)
        weights[f"{name}.bias"] = _normal(2 * seed + 1, shape[0], scale=0.05)
    return weights


@functools.cache
def _gpt2() -> sampling.Weights:
    """Random weights of the model's shapes. Each layer's are copies, which take the same time."""
    width = 768
    layer = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    shapes = {"wte": (50257, width), "wpe": (1024, width), "ln_f": (width,)}
    shapes |= {f"h.{i}.{name}": shape for i in range(12) for name, shape in layer.items()}
    draw = functools.cache(functools.partial(_normal, 0, scale=0.1))
    weights = {f"{name}.bias": draw(shape[-1]) for name, shape in shapes.items()}
    weights |= {f"{name}.weight": draw(*x, mean=len(x) == 1) for name, x in shapes.items()}
    return jax.tree.map(jnp.copy, weights)


def _prompts(batch: int) -> tuple[Any, ...]:
    prompts = jax.device_put(np.random.default_rng(0).integers(50257, size=(batch, 16)))
    return _gpt2(), jax.random.key(0), prompts, {"temperature": 1.0, "top_p": 0.9}


def _greedy(*inputs: Any) -> tuple[Any, ...]:
    return *inputs[:-1], inputs[-1] | {"temperature": 0.0}


def _texts(count: int, length: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    mask = np.arange(length) < rng.integers(length // 2, length, (count, 1))
    return _minilm(), *jax.device_put((rng.integers(0, 30522, mask.shape), mask))


def _query(example: ModuleType, index: jax.Array, *text: Any) -> jax.Array:
    """Only the scores: rounding may swap passages that nearly tie."""
    return example.nearest(example.encode(*text), index, 10)[0]


def _training_data(tokens: int, width: int) -> tuple[Any, ...]:
    x, target = experts.batch(0, tokens, width)
    return experts.initial_state(x), x, target


def _train(example: ModuleType, state: Any, *batch: jax.Array, steps: int) -> jax.Array:
    for _ in range(steps):
        state, loss = example.train_step(state, *batch)
    return loss


def training(mixture: models.Mixture, encoder: models.Encoder) -> Iterator[Program]:
    def step(name: str, model: models.Model, ours: ModuleType, **options: Any) -> Program:
        return Program(
            f"train {name}",
            functools.partial(models.inputs, model),
            *(functools.partial(models.train_step, model, each) for each in (ours, stock)),
            tolerance=0.05,
            compared=models.gradients,
            is_whole=True,
            **options,
        )

    name = f"{mixture.experts} experts on {mixture.batch} x {mixture.tokens} tokens"
    yield step(
        f"{name}, accelerate",
        mixture,
        stock,
        ops=("top_k", "ragged"),
        bar=1 / 5,
        is_accelerated=True,
    )
    yield step(f"{name}, moe", mixture, ho, ops=("moe",), bar=1 / 5)
    unfused = mixture._replace(is_fused=False)
    yield step(f"{name}, three ops", unfused, ho, ops=("experts", "gelu"), bar=1 / 5)
    yield step(
        f"ViT-Base on {encoder.batch} x {encoder.tokens} tokens", encoder, ho, ops=("dot", "gelu")
    )


def decoding(model: gpt_oss.Model) -> Iterator[Program]:
    decode = functools.partial(functools.partial, gpt_oss.decode, model)
    for batch, bar in (1, 1 / 2.5), (32, NO_SLOWER):
        yield Program(
            f"decode {model.steps} tokens of gpt-oss-120b in MXFP4 at batch {batch}",
            functools.partial(gpt_oss.inputs, model, batch),
            decode(gpt_oss.ours),
            {name: decode(layer) for name, layer in gpt_oss.STOCK.items()},
            tolerance=0.03,
            ops=("quantized",),
            bar=bar,
            settled=gpt_oss.with_fixed_routes,
            compared=lambda result: result[1][0],  # After one swap, two texts never meet again.
            is_whole=True,
            is_large=True,
        )


def scanned_training(model: qwen.Model) -> Iterator[Program]:
    step = functools.partial(functools.partial, qwen.train_step, model)
    name = f"train {model.layers} layers of Qwen3-30B-A3B on {model.batch} x {model.tokens} tokens"
    for label, layer, ops in [
        ("moe", qwen.fused, ("moe",)),
        ("accelerate", functools.partial(qwen.three_ops, stock), ("top_k", "ragged")),
        ("three ops", functools.partial(qwen.three_ops, ho), ("experts",)),
    ]:
        yield Program(
            f"{name}, {label}",
            functools.partial(qwen.inputs, model),
            step(layer),
            step(qwen.padded_tiles),
            tolerance=0.1,  # Rounding sends a few tokens of the later layers to other experts.
            ops=ops,
            settled=qwen.for_gradients,
            compared=qwen.some_of_the_experts,
            is_whole=True,
            is_accelerated=label == "accelerate",
            is_large=True,
        )


def examples() -> Iterator[Program]:
    twins = {example: stock.twin(example) for example in (experts, sampling, search)}

    def both(example: ModuleType, run: Callable[..., Any], **options: Any) -> list[Any]:
        return [functools.partial(run, each, **options) for each in (example, twins[example])]

    for batch in (1, 64):
        yield Program(
            f"sampling, 64 tokens of GPT-2 at batch {batch}",
            functools.partial(_prompts, batch),
            *both(sampling, lambda example, *inputs: example.generate(*inputs, steps=64)),
            tolerance=0.2,  # Rounding may swap two tokens that nearly tie, in a row or two.
            ops=("sample",),
            settled=_greedy,
            compared=lambda tokens: tokens[:, 0],  # After one swap, two texts never meet again.
            is_whole=True,
        )
    yield Program(
        "search, embed 256 passages of 128 tokens",
        lambda: _texts(256, 128),
        *both(search, lambda example, *text: example.encode(*text)),
        ops=("dot", "gelu"),
        tolerance=0.01,
    )
    yield Program(
        "search, 1 question in 100000 passages",
        lambda: (_normal(0, 100_000, 384), *_texts(1, 64)),
        *both(search, _query),
        ops=("dot", "gelu", "top_k"),
        tolerance=0.01,
    )
    yield Program(
        "experts, 20 steps on 16384 tokens of width 512",
        lambda: _training_data(16384, 512),
        *both(experts, _train, steps=20),
        ops=("moe",),
        tolerance=0.02,
    )


def tiny_calls() -> Iterator[Program]:
    square, row = (8, 8), (8,)
    ops = {
        "top_k": (lambda x: ho.top_k(x, 2), lambda x: jax.lax.top_k(x, 2), [square]),
        "fast_gelu": (ho.fast_gelu, jax.nn.gelu, [square]),
        "batched_dot": (ho.batched_dot, jnp.matmul, [(2, *square)] * 2),
        "dense": (ho.dense, lambda x, w, bias: x @ w + bias, [square, square, row]),
    }
    modules = {name: op for op, name in OPS.items()}
    for name, (*calls, shapes) in ops.items():
        for mode, wrap in [("jitted", jax.jit), ("eager", lambda call: call)]:
            yield Program(
                f"tiny {name}, {mode}",
                lambda shapes=shapes: tuple(_normal(i, *x) for i, x in enumerate(shapes)),
                *map(wrap, calls),
                tolerance=0.01,
                ops=(modules[name],),
                bar=TINY_CALL_ALLOWANCE,
            )


def layer() -> Program:
    """Short enough that time spent on the host, which kernel times leave out, would show."""
    return Program(
        "dense with GELU, 16384 x 256 x 3072",
        lambda: (_normal(0, 16384, 256), _normal(1, 256, 3072, scale=1 / 16), _normal(2, 3072)),
        jax.jit(functools.partial(ho.dense, activation="gelu")),
        jax.jit(lambda x, w, bias: jax.nn.gelu(x @ w + bias[None])),
        ops=("dense",),
        tolerance=0.01,
    )
