"""Lowering for the extension's platform, CUDA or ROCm, emits calls that the extension holds."""

import jax
import jax.numpy as jnp
import pytest
from lowering import lowered, needs_kernels, targets

import jax_halfops as ho
from jax_halfops._core import extension

pytestmark = needs_kernels

# A function, the shapes of its operands, and a word in the name of a call that it must emit.
CASES = {
    "dispatch and combine": (
        lambda x, weights, **kw: ho.combine(
            *ho.dispatch(x, weights.argsort(), 8, **kw), weights, **kw
        ),
        [(512, 64), (512, 2)],
        "move",
    ),
    "filter_logits": (lambda x, **kw: ho.filter_logits(x, top_p=0.9, **kw), [(8, 999)], "sample"),
    "sample": (
        lambda x, **kw: x[:, ho.sample(jax.random.key(0), x, top_p=0.9, **kw)],
        [(8, 999)],
        "sample",
    ),
    "top_k of short rows": (lambda x, **kw: ho.top_k(x, 4, **kw)[0], [(512, 64)], "top_k"),
    "top_k of long rows": (lambda x, **kw: ho.top_k(x, 64, **kw)[0], [(8, 131072)], "top_k"),
    "fast_gelu": (ho.fast_gelu, [(1024, 4096), (4096,)], "gelu"),
    "small products": (ho.batched_dot, [(100, 50, 30), (100, 30, 20)], "dot"),
    "large products": (ho.batched_dot, [(4, 2048, 1024), (4, 1024, 512)], "dot"),
    "odd products": (ho.batched_dot, [(4095, 4095), (4095, 4095)], "dot"),
    "dot_general": (
        lambda a, b, **kw: ho.dot_general(a, b, (([2], [2]), ([0], [0])), **kw),
        [(100, 50, 30), (100, 20, 30)],
        "dot",
    ),
    "dense": (ho.dense, [(4096, 1024), (1024, 4096), (4096,)], "dot"),
}


def our_calls(function, shapes, dtype, platform):
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return set(targets(lowered(function, *operands, platform=platform)))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("case", CASES)
def test_an_op_and_its_gradient_lower_to_registered_calls(case, dtype):
    op, shapes, word = CASES[case]

    def forward_and_backward(*operands):
        result, backward = jax.vjp(lambda *x: op(*x, implementation="native"), *operands)
        return result, backward(result)

    calls = our_calls(forward_and_backward, shapes, dtype, extension.PLATFORM)
    assert any(word in name for name in calls)
    assert calls <= extension.TARGETS


@pytest.mark.parametrize("case", ["top_k of long rows", "fast_gelu", "filter_logits"])
def test_the_default_lowers_to_our_calls(case):
    op, shapes, word = CASES[case]
    assert any(word in name for name in our_calls(op, shapes, jnp.bfloat16, extension.PLATFORM))


@pytest.mark.parametrize("case", ["odd products", "dense"])
def test_by_default_only_nvidia_gets_our_products(case):
    op, shapes, word = CASES[case]
    calls = our_calls(op, shapes, jnp.bfloat16, extension.PLATFORM)
    assert any(word in name for name in calls) == (extension.PLATFORM == "cuda")


def test_only_nvidia_gets_our_ragged_product():
    def product(implementation):
        def call(lhs, rhs):
            return ho.ragged_dot(lhs, rhs, jnp.arange(4), implementation=implementation)

        return our_calls(call, [(8, 8), (4, 8, 8)], jnp.bfloat16, extension.PLATFORM)

    assert bool(product(None)) == (extension.PLATFORM == "cuda")
    if extension.PLATFORM == "rocm":
        with pytest.raises(RuntimeError, match=r"ragged_dot: .*needs an NVIDIA GPU"):
            product("native")


def test_the_other_vendor_is_refused_with_the_build_option():
    (other,) = set(extension.GPU_PLATFORMS) - {extension.PLATFORM}
    with pytest.raises(RuntimeError, match=f"built for {extension.PLATFORM}.*PLATFORM={other}"):
        our_calls(lambda x: ho.fast_gelu(x, implementation="native"), [(8,)], jnp.float16, other)
