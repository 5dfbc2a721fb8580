"""Small checkpoints of random codes, with the weights that each format's own reader makes of them.

Running this file records them in `RECORDED`. That needs PyTorch, Transformers, compressed-tensors,
and `pip install --no-deps auto-gptq`. The recorded versions are in the file's metadata.
"""

import importlib.metadata
import runpy
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "data" / "quantized_checkpoints.safetensors"
OUTPUTS, INPUTS, GROUP = 32, 96, 32


def _random(dtype, *shape, low=0, high=256):
    import torch

    return torch.randint(low, high, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def gpt_oss():
    """Its whole layer, with pre-activations that reach the clamps."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    config = GptOssConfig(hidden_size=64, intermediate_size=32, num_local_experts=2)
    config._experts_implementation = "eager"
    layer, tensors = GptOssExperts(config).requires_grad_(False), {}
    for name, (outputs, inputs) in {"gate_up_proj": (64, 64), "down_proj": (64, 32)}.items():
        blocks = _random(torch.uint8, 2, outputs, inputs // 32, 16)
        scales = _random(torch.uint8, *blocks.shape[:-1], low=122, high=126)
        read = convert_moe_packed_tensors(blocks, scales)
        getattr(layer, name).copy_(read)
        bias = getattr(layer, f"{name}_bias").normal_()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
        tensors[f"{name}_read"] = read.mT
    x, (weights, experts) = torch.randn(6, 64), torch.rand(6, 2).topk(2)
    y = layer(x, experts, weights)
    return tensors | {"x": x, "experts": experts.int(), "weights": weights, "y": y}


def deepseek():
    """Both sides end in a short block."""
    import torch
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    weight, scales = (64 * torch.randn(130, 144)).to(torch.float8_e4m3fn), torch.rand(2, 2)
    read = _dequantize_fp8_weight(weight, scales, [128, 128], torch.float32)
    return {"weight": weight, "weight_scale_inv": scales, "read": read.bfloat16()}


def _compressed(format, scale_dtype="bfloat16", tensors=None, **arguments):
    """Rounds a random matrix, unless there are `tensors` to read."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments["scale_dtype"] = torch.uint8 if scale_dtype == "uint8" else None
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    compressor = BaseCompressor.get_value_from_registry(format)
    if tensors is None:
        w = torch.randn(OUTPUTS, INPUTS).bfloat16()
        groups = w.view(OUTPUTS, -1, arguments.get("group_size", INPUTS))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        plain = {"weight": w, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
        tensors = compressor.compress(plain, scheme)
    return tensors | {"read": compressor.decompress(tensors, scheme)["weight"]}


def _int4(**options):
    return _compressed("pack-quantized", num_bits=4, strategy="group", group_size=GROUP, **options)


def awq():
    """By compressed-tensors' converter."""
    import torch
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    tensors = {
        "qweight": _random(torch.int32, INPUTS, OUTPUTS // 8),
        "qzeros": _random(torch.int32, INPUTS // GROUP, OUTPUTS // 8),
        "scales": torch.rand(INPUTS // GROUP, OUTPUTS).half(),
    }
    converted = AutoAWQConverter(4, GROUP).process({f"w.{k}": x for k, x in tensors.items()})
    converted = {name.removeprefix("w."): x for name, x in converted.items()}
    return tensors | {"read": _int4(tensors=converted, symmetric=False)["read"]}


def gptq():
    """By AutoGPTQ's layer, which is loaded alone since the package needs older libraries."""
    import torch

    path = "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py"
    module = runpy.run_path(str(importlib.metadata.distribution("auto-gptq").locate_file(path)))
    layer = module["QuantLinear"](4, GROUP, INPUTS, OUTPUTS, bias=False)
    for words in layer.qweight, layer.qzeros:
        words.copy_(_random(torch.int32, *words.shape))
    layer.scales.uniform_()
    return layer.state_dict() | {"read": layer(torch.eye(INPUTS).half()).T}


def checkpoints():
    mxfp4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    return {
        "gpt_oss": gpt_oss(),
        "deepseek": deepseek(),
        "int4": _int4(),
        "int4_zeros": _int4(symmetric=False),
        "int8": _compressed("int-quantized", num_bits=8, strategy="channel"),
        "fp8": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        "mxfp4": _compressed("mxfp4-pack-quantized", "uint8", **mxfp4),
        "awq": awq(),
        "gptq": gptq(),
    }


if __name__ == "__main__":
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    flat = {
        f"{family}.{name}": x.contiguous()
        for family, tensors in checkpoints().items()
        for name, x in tensors.items()
    }
    readers = "transformers", "compressed-tensors", "auto-gptq"
    save_file(flat, RECORDED, {name: importlib.metadata.version(name) for name in readers})
