"""Answers a prompt with IBM's Granite, a mixture of experts, with a key-value cache.

python examples/granite.py "Why is the sea salty?" --quantize int4
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jax_halfops as ho

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
EXPERTS = "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"
CHUNK = 256  # The prompt is read this many tokens at a time, which bounds attention's memory.

Weights = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # A layer's keys and values: [head, position, width].

product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Config(NamedTuple):
    """The fields of config.json that the model uses."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    num_experts_per_tok: int
    max_position_embeddings: int
    eos_token_id: int
    rope_theta: float
    rms_norm_eps: float
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float


class Checkpoint:
    """From the folder of that name, or else from the Hugging Face hub. No weights are read yet."""

    def __init__(self, model: str = MODEL) -> None:
        try:
            is_local = Path(model).exists() or model.count("/") != 1 or model[0] in "./~"
            folder = Path(model if is_local else snapshot_download(model, allow_patterns=FILES))
            if missing := [name for name in FILES if not (folder / name).is_file()]:
                raise ValueError(f"found no {' or '.join(missing)}")
            fields = json.loads((folder / "config.json").read_bytes())
            if fields.get("model_type") != "granitemoe":
                raise ValueError(f"its model_type is {fields.get('model_type')}, not granitemoe")
            self.config = Config(*(fields[name] for name in Config._fields))
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            self._file = safe_open(folder / "model.safetensors", "numpy")
        except Exception as error:  # Tokenizers raises nothing narrower.
            cure = f"connect to the hub for {MODEL}, or give --model a folder with its files"
            raise ValueError(f"cannot load {model} ({error}); {cure}") from error

    def _read(self, prefix: str, names: list[str], dtype: Any) -> Weights:
        tensors = {name: self._file.get_tensor(f"{prefix}.{name}.weight") for name in names}
        return jax.device_put({name: x.astype(dtype, copy=False) for name, x in tensors.items()})

    def ends(self, dtype: Any) -> Weights:
        return self._read("model", ["embed_tokens", "norm"], dtype)

    def layer(self, index: int, dtype: Any) -> Weights:
        names = [*EXPERTS, "block_sparse_moe.router.layer"]
        names += [f"self_attn.{x}_proj" for x in "qkvo"]
        names += ["input_layernorm", "post_attention_layernorm"]
        return self._read(f"model.layers.{index}", names, dtype)


def quantized(w: Weights, format: str, group: int | None = None) -> Weights:
    """A layer whose experts are in that format. The rest of the model needs no change."""
    return w | {name: ho.quantize(w[name], format, group=group) for name in EXPERTS}


def load(checkpoint: Checkpoint, dtype: Any, format: str | None = None) -> Weights:
    """Each layer is quantized as it arrives, so the whole model is never held in `dtype`."""
    layers, count = [], checkpoint.config.num_hidden_layers
    for i in range(count):
        print(f"\rloading layer {i + 1} of {count}", end="", file=sys.stderr, flush=True)
        w = checkpoint.layer(i, dtype)
        layers.append(jax.block_until_ready(quantized(w, format) if format else w))
    print(file=sys.stderr)
    return checkpoint.ends(dtype) | {"layers": layers}


def norm(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    """From the float32 residual stream to the dtype of the weights."""
    x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + config.rms_norm_eps)
    return (x * gain[None].astype(jnp.float32)).astype(gain.dtype)


def rotated(config: Config, heads: jax.Array, positions: jax.Array) -> jax.Array:
    speeds = config.rope_theta ** -np.linspace(0, 1, heads.shape[-1] // 2, endpoint=False)
    angles = jnp.outer(positions.astype(jnp.float32), np.float32(speeds))[None]
    (a, b), cos, sin = jnp.split(heads, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(
    config: Config, w: Weights, x: jax.Array, cache: Cache, start: Any
) -> tuple[jax.Array, Cache]:
    h, positions = norm(config, x, w["input_layernorm"]), start + jnp.arange(len(x))
    key_heads, length, width = cache[0].shape
    q, k, v = (
        product("td,od->to", h, w[f"self_attn.{name}_proj"])
        .reshape(len(x), -1, width)
        .swapaxes(0, 1)
        for name in "qkv"
    )
    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(old, new.astype(h.dtype), start, 1)
        for old, new in zip(cache, (rotated(config, k, positions), v), strict=True)
    )
    queries = rotated(config, q, positions).astype(h.dtype).reshape(key_heads, -1, len(x), width)
    scores = config.attention_multiplier * product("hgtw,hpw->hgtp", queries, keys)
    is_seen = positions[:, None] >= jnp.arange(length)[None]
    shares = jax.nn.softmax(jnp.where(is_seen[None, None], scores, -jnp.inf)).astype(h.dtype)
    mixed = product("hgtp,hpw->hgtw", shares, values).transpose(2, 0, 1, 3).reshape(x.shape)
    y = product("ti,di->td", mixed.astype(h.dtype), w["self_attn.o_proj"])
    return x + config.residual_multiplier * y, (keys, values)


def route(config: Config, w: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The experts' input, each token's experts, and their weights."""
    h = norm(config, x, w["post_attention_layernorm"])
    logits = product("td,gd->tg", h, w["block_sparse_moe.router.layer"])
    scores, experts = ho.top_k(logits, config.num_experts_per_tok)
    return h, experts, jax.nn.softmax(scores)


@functools.partial(jax.jit, static_argnums=0)
def layer(
    config: Config, w: Weights, x: jax.Array, cache: Cache, start: Any
) -> tuple[jax.Array, Cache]:
    x, cache = attend(config, w, x, cache, start)
    y = ho.moe(*route(config, w, x), *(w[name] for name in EXPERTS), transpose=True)
    return x + config.residual_multiplier * y.astype(jnp.float32), cache


def embed(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    return config.embedding_multiplier * weights["embed_tokens"][tokens].astype(jnp.float32)


def predict(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    h = norm(config, x, weights["norm"])
    return product("td,vd->tv", h, weights["embed_tokens"]) / config.logits_scaling


def empty_cache(config: Config, length: int, dtype: Any) -> Cache:
    shape = config.num_key_value_heads, length, config.hidden_size // config.num_attention_heads
    return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="caches")
def forward(
    config: Config, weights: Weights, tokens: jax.Array, caches: list[Cache], start: Any, last: Any
) -> tuple[jax.Array, list[Cache]]:
    """Reads tokens from the position `start`, and gives the logits that follow `tokens[last]`."""
    x, caches = embed(config, weights, tokens), list(caches)
    for i, w in enumerate(weights["layers"]):
        x, caches[i] = layer(config, w, x, caches[i], start)
    return predict(config, weights, x[last][None]), caches


def read_prompt(
    config: Config, weights: Weights, prompt: list[int], room: int
) -> tuple[jax.Array, list[Cache]]:
    """The next token's logits, and caches with room for that many more."""
    chunk = min(len(prompt), CHUNK)
    padded = np.pad(np.int32(prompt), (0, -len(prompt) % chunk))  # No token sees a later one.
    length, dtype = max(len(padded), len(prompt) + room), weights["norm"].dtype
    caches = [empty_cache(config, length, dtype) for _ in weights["layers"]]
    for start in range(0, len(padded), chunk):
        tokens, last = padded[start : start + chunk], (len(prompt) - 1) % chunk
        logits, caches = forward(config, weights, tokens, caches, start, last)
    return logits, caches


@jax.jit
def draw(key: jax.Array, position: Any, logits: jax.Array, options: dict[str, Any]) -> jax.Array:
    return ho.sample(jax.random.fold_in(key, position), logits, **options)


def generate(
    config: Config, weights: Weights, key: jax.Array, prompt: list[int], most: int, **options: Any
) -> Iterator[int]:
    """Tokens as they are drawn, up to and with the end of the text. The options go to `sample`."""
    logits, caches = read_prompt(config, weights, prompt, most)
    for position in range(len(prompt), len(prompt) + most):
        token = draw(key, position, logits, options)
        # The next step is queued first, so that the device works while the host prints.
        logits, caches = forward(config, weights, token, caches, position, 0)
        yield token.item()
        if token.item() == config.eos_token_id:
            return


def chat(question: str) -> str:
    """In the form that the model was tuned on."""
    turns = {"system": "You are a helpful assistant.", "user": question}
    role = "<|start_of_role|>{}<|end_of_role|>".format
    past = "".join(f"{role(name)}{text}<|end_of_text|>\n" for name, text in turns.items())
    return past + role("assistant")


def show(tokens: Iterator[int], tokenizer: Tokenizer, weights: Weights) -> None:
    """Prints the answer as it comes, and then its speed and the weights' memory."""
    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in tokens:
        times.append(time.perf_counter())
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print(flush=True)
    # The first token waits for the prompt and the compiler, so the clock starts with it.
    steps, seconds = len(times) - 1, times[-1] - times[0]
    speed = f"{len(times)} tokens, {steps / seconds:.1f} a second" if steps else "1 token"
    size = sum(x.nbytes for x in jax.tree.leaves(weights))
    print(f"{speed}; the weights take {size / 1e9:.2f} GB", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", help="or - to read it from standard input")
    parser.add_argument("--quantize", choices=["int8", "fp8", "int4", "mxfp4"], help="the experts")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the best token")
    parser.add_argument("--top-p", type=float, default=0.9, help="keep this share of probability")
    parser.add_argument("--tokens", type=int, default=256, help="the most to answer with")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=MODEL, help=f"a folder that holds {', '.join(FILES)}")
    arguments = parser.parse_args(argv)
    options = {"temperature": arguments.temperature, "top_p": arguments.top_p}
    try:
        question = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
        if not question.encode().strip():
            raise ValueError("the prompt is empty; ask a question, in quotes")
        if arguments.tokens < 1:
            raise ValueError("--tokens must be at least 1")
        # Here the options are numbers, which are checked. Once traced, they would be clamped.
        jax.eval_shape(functools.partial(ho.filter_logits, **options), np.zeros(1, np.float32))
        checkpoint = Checkpoint(arguments.model)
    except UnicodeError:
        parser.error("the prompt is not UTF-8 text")
    except ValueError as error:
        parser.error(str(error).removeprefix("filter_logits: "))

    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    prompt = tokenizer.encode(chat(question)).ids
    if len(prompt) + arguments.tokens > config.max_position_embeddings:
        parser.error(
            f"the prompt's {len(prompt):,} tokens and the answer's {arguments.tokens:,} exceed the "
            f"model's {config.max_position_embeddings:,}; shorten the prompt, or lower --tokens"
        )
    weights = load(checkpoint, jnp.dtype(arguments.dtype), arguments.quantize)
    print("compiling, and reading the prompt", file=sys.stderr)
    key = jax.random.key(arguments.seed % 2**32)
    # By default a GPU would round float32 operands to TF32.
    with jax.default_matmul_precision("highest" if arguments.dtype == "float32" else None):
        tokens = generate(config, weights, key, prompt, arguments.tokens, **options)
        show(tokens, tokenizer, weights)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # Not every terminal can show every letter.
    main()
