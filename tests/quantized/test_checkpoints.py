"""The manual's recipes, on tensors that each format's own reader has read."""

import functools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F32, wide
from package import documents
from ragged.oracle import IMPLEMENTATIONS

import jax_halfops as ho
from quantized.makers_reference import RECORDED

on_each = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def recipe(name):
    nibbles = documents.function("quantized.md", "nibbles", np=np)
    return documents.function("quantized.md", name, np=np, nibbles=nibbles)


@functools.cache
def recorded(family):
    pairs = ((*name.split("."), x) for name, x in recipe("read_tensors")(RECORDED).items())
    return {name: x for each, name, x in pairs if each == family}


def as_they_are(format):
    return lambda values, scales: ho.Quantized(values, scales, format)


# The family, what makes its matrix, and from which tensors.
FAMILIES = {
    "gpt_oss": (as_they_are("mxfp4"), "down_proj_blocks down_proj_scales"),
    "deepseek": (as_they_are("fp8"), "weight weight_scale_inv"),
    "int4": (as_they_are("int4"), "weight_packed weight_scale"),
    "int8": (as_they_are("int8"), "weight weight_scale"),
    "fp8": (as_they_are("fp8"), "weight weight_scale"),
    "mxfp4": (as_they_are("mxfp4"), "weight_packed weight_scale"),
    "int4_zeros": (
        recipe("from_compressed_tensors"),
        "weight_packed weight_scale weight_zero_point",
    ),
    "gptq": (recipe("from_gptq"), "qweight qzeros scales g_idx"),
    "awq": (recipe("from_awq"), "qweight qzeros scales"),
}


def matrix_and_reading(family):
    tensors, (make, names) = recorded(family), FAMILIES[family]
    read = tensors["down_proj_read" if family == "gpt_oss" else "read"]
    return make(*(tensors[name] for name in names.split())), read


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_are_those_of_the_makers_reader(family):
    q, read = matrix_and_reading(family)
    np.testing.assert_array_equal(wide(q.dequantize(read.dtype)), wide(read), strict=True)


@on_each
@pytest.mark.parametrize("family", ["int4_zeros", "gptq", "awq"])
def test_a_rearranged_matrix_is_multiplied_within_2_ulp(family, implementation):
    q, read = matrix_and_reading(family)
    rows, stack = np.eye(read.shape[1], dtype=read.dtype), jax.tree.map(lambda x: x[None], q)
    options = {"transpose_rhs": True, "implementation": implementation}
    y = ho.ragged_dot(rows, stack, np.int32([len(rows)]), **options)
    assert (abs(wide(y).T - wide(read)) <= 2 * wide(np.spacing(abs(read)))).all()


def test_gptqs_second_version_stores_zero_points_as_they_are():
    qweight, qzeros, scales, g_idx = (recorded("gptq")[x] for x in FAMILIES["gptq"][1].split())
    sevens, eights = (np.full_like(qzeros.view("u1"), x).view("i4") for x in (0x77, 0x88))
    for words, version in (sevens, 1), (eights, 2):
        assert (recipe("from_gptq")(qweight, words, scales, g_idx, version).zeros == 8).all()
    with pytest.raises(ValueError, match="desc_act"):
        recipe("from_gptq")(qweight, qzeros, scales, g_idx[::-1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-5), (BF16, 2**-6)], ids=str)
def test_gpt_osss_layer_is_that_of_transformers(dtype, tolerance):
    """Its tensors come straight from safetensors' own loader."""
    from safetensors import safe_open

    with safe_open(RECORDED, "numpy") as file:
        tensors = {name: file.get_tensor(f"gpt_oss.{name}") for name in recorded("gpt_oss")}
    x, routing = tensors["x"].astype(dtype), (tensors["experts"], tensors["weights"])
    with jax.default_matmul_precision("highest"):
        named = {f"experts.{name}": tensor for name, tensor in tensors.items()}
        y = documents.function("recipes.md", "gpt_oss_experts")(x, *routing, named)
    assert np.linalg.norm(wide(y) - tensors["y"]) < tolerance * np.linalg.norm(tensors["y"])


def test_experts_that_are_stored_apart_can_be_stacked():
    given, tensors = recorded("deepseek"), {}
    for e in range(3):
        name = f"mlp.experts.{e}.up_proj.weight"
        tensors |= {name: given["weight"], f"{name}_scale_inv": 2**e * given["weight_scale_inv"]}
    q = recipe("stacked_fp8")(tensors, "mlp.experts", "up_proj", 3)
    exact = [2**e * wide(given["read"]) for e in range(3)]
    np.testing.assert_array_equal(wide(q.dequantize(BF16)), exact)


def test_a_stack_of_layers_may_be_one_layer_of_all_their_experts():
    rng, choices = np.random.default_rng(0), np.int32([[0, 2], [1, -1], [3, 1]])
    x, weights = rng.standard_normal((3, 32), F32), rng.random((3, 2), F32)
    stack = [ho.quantize(rng.standard_normal((2, 3, n, 32), F32) / 6, "int4") for n in (64, 32)]
    with jax.default_matmul_precision("highest"):
        y = documents.function("recipes.md", "all_layers")(x, choices, weights, *stack)
        for i in range(2):
            own = jax.tree.map(lambda array, i=i: array[i], stack)
            x = x + ho.moe(x, choices, weights, *own, transpose=True)
    np.testing.assert_allclose(y, x, atol=1e-5)
