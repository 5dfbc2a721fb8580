"""Runs custom calls, as a compiled program has them, against NumPy."""

import jax
from dot import oracle as dot_oracle
from gelu import oracle as gelu_oracle
from top_k import oracle as top_k_oracle


def _top_k(operands, results, *, largest, sorted):
    assert sorted
    wanted = top_k_oracle.expected(*operands, results[0].shape[-1], largest=largest)
    top_k_oracle.assert_same(results[:2], wanted)


def _gelu_inputs(operands, has_bias, has_gate):
    names = ["x", *["bias"] * has_bias, *["gate"] * has_gate]
    pairs = zip(names, operands, strict=True)
    return {name: x[:, None] if name == "bias" else x for name, x in pairs}


def _gelu(operands, results, *, approximate, has_bias, has_gate):
    inputs = _gelu_inputs(operands, has_bias, has_gate)
    gelu_oracle.assert_matches(inputs, operands[0], *results, {}, approximate)


def _gelu_backward(operands, results, *, approximate, has_bias, has_gate, **wants):
    inputs = _gelu_inputs(operands[:-1], has_bias, has_gate)
    wanted = [name for name in inputs if wants[f"wants_{name}"]]
    gradients = {x: y.reshape(inputs[x].shape) for x, y in zip(wanted, results, strict=False)}
    gelu_oracle.assert_gradients_match(inputs, operands[-1], gradients, approximate)


def _product(operands, results, *, arithmetic=0, **options):
    assert arithmetic == 0, "the oracle takes plain float32 sums"
    dot_oracle.assert_rounded_once(results[0], *operands, **options)


_CHECKS = {"top_k": _top_k, "gelu": _gelu, "gelu_backward": _gelu_backward}
_CHECKS |= dict.fromkeys(["dot", "bias_dot", "small_dot", "vector_dot"], _product)


def check(calls):
    operands = [
        [dot_oracle.normal(x.shape, x.dtype, i) for i, x in enumerate(call.operands)]
        for call in calls
    ]
    run_all = jax.jit(lambda each: [call.run(*x) for call, x in zip(calls, each, strict=True)])
    for call, x, results in zip(calls, operands, jax.device_get(run_all(operands)), strict=True):
        _CHECKS[call.name.rpartition("_v")[0]](x, results, **call.attributes)
