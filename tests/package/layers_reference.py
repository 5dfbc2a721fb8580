"""The expert layers of four model families, routers included, by Transformers in float32.

The weights are small and random. Running this file records them in `RECORDED`, with the results,
and needs PyTorch and Transformers.
"""

import importlib
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parents[1] / "data" / "moe_layers.npz"
TOKENS, WIDTH, HIDDEN, EXPERTS = 24, 16, 8, 32
# The module, its configuration and its layer.
FAMILIES = {
    "qwen3": ("qwen3_moe", "Qwen3MoeConfig", "Qwen3MoeSparseMoeBlock"),
    "gpt_oss": ("gpt_oss", "GptOssConfig", "GptOssMLP"),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3Config", "DeepseekV3MoE"),
    "gemma4": ("gemma4", "Gemma4TextConfig", "Gemma4TextDecoderLayer"),
}
_FIELDS = {
    "hidden_size": WIDTH,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], HIDDEN),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    "norm_topk_prob": True,
    "enable_moe_block": True,
    "top_k_experts": 8,
    "hidden_size_per_layer_input": 0,
    "_experts_implementation": "eager",
}


def _gemmas_experts(layer, x):
    """They are a branch of the decoder layer, which runs here with no attention."""
    seen = []
    layer.self_attn.forward = lambda hidden_states, **_: (0 * hidden_states, None)
    layer.post_feedforward_layernorm_2.register_forward_hook(lambda _, __, y: seen.append(y))
    layer(x)
    return seen[0]


def computed(family):
    import torch

    name, configuration, kind = FAMILIES[family]
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = getattr(module, configuration)()
    for field, value in _FIELDS.items():
        setattr(config, field, value)
    layer = getattr(module, kind)(config, *[0] * (family == "gemma4")).requires_grad_(False)
    torch.manual_seed(0)
    arrays = {name: w for name, w in layer.state_dict().items() if "self_attn" not in name}
    # bfloat16 holds them all. The experts' are large enough to reach gpt-oss's clamps.
    for name, w in arrays.items():
        w.copy_(torch.randn(w.shape).bfloat16() / (1 if name.startswith("experts") else 4))
    x = torch.randn(1, TOKENS, WIDTH).bfloat16().float()
    y = _gemmas_experts(layer, x) if family == "gemma4" else layer(x)
    arrays |= {"x": x[0], "y": (y[0] if family == "gpt_oss" else y)[0]}
    return {f"{family}.{name}": x.numpy() for name, x in arrays.items()}


if __name__ == "__main__":
    arrays = {name: x for family in FAMILIES for name, x in computed(family).items()}
    np.savez_compressed(RECORDED, **arrays)
