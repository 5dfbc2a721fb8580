"""Granite's logits by Transformers in float32: the published model's, and a tiny random one's.

Running this file records them in `RECORDED`, and needs PyTorch and Transformers.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parents[1] / "data" / "granite_logits.npz"
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SYSTEM, QUESTION = "You are a helpful assistant.", "Why is the sea salty?"
STEPS = 6
STRIDE = 97  # Of the published model's logits, those of every 97th token are recorded.

SPECIAL = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"]
TINY = {
    "model_type": "granitemoe",
    "vocab_size": 256 + len(SPECIAL),
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 400,
    "eos_token_id": 0,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.5,
    "tie_word_embeddings": True,
}


def write_tiny(folder):
    """A checkpoint with the published one's files and names, whose tokens are bytes."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    layer = {f"self_attn.{x}_proj": (64 if x in "qo" else 32, 64) for x in "qkvo"}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    experts = {"router.layer": (8, 64), "input_linear": (8, 64, 64), "output_linear": (8, 64, 32)}
    layer |= {f"block_sparse_moe.{name}": shape for name, shape in experts.items()}
    shapes = {"embed_tokens": (TINY["vocab_size"], 64), "norm": (64,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    rng = np.random.RandomState(0)  # NumPy never changes this generator's numbers.
    tensors = {
        f"model.{name}.weight": np.float32(rng.randn(*shape) / 8 + (len(shape) == 1))
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(TINY), "utf-8")
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))


def greedy(name, model, prompt, stride):
    """Each step reads the whole text again, with no cache."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    text, logits = list(prompt), []
    for _ in range(STEPS):
        logits.append(model(torch.tensor([text]), use_cache=False).logits[0, -1].numpy())
        text.append(int(logits[-1].argmax()))
    arrays = {"prompt": prompt, "answer": text[-STEPS:], "logits": np.stack(logits)[:, ::stride]}
    return {f"{name}.{key}": x for key, x in arrays.items()}


def computed():
    from transformers import AutoTokenizer

    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    options = {"add_generation_prompt": True, "return_dict": False}
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(turns, **options)
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder))
        tiny = greedy("tiny", folder, list(range(3, 250, 13)), 1)
    return tiny | greedy("published", MODEL, prompt, STRIDE)


if __name__ == "__main__":
    np.savez(RECORDED, **computed())
