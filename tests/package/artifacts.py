"""The exported programs in data/exported, one per custom call, which releases must keep running.

In tests/, `python -m package.artifacts` writes those that are missing. Run it with the oldest
supported JAX and the CUDA build; it needs no GPU. Never replace the file of a released call.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from dot import oracle as dot_oracle
from dot.oracle import BF16, F16, F32, normal
from experts import oracle as experts_oracle
from gelu import oracle as gelu_oracle
from moe import whole_numbers
from quantized import oracle as quantized_oracle
from quantized import whole_numbers as quantized_numbers
from ragged import oracle as ragged_oracle
from sample import oracle as sample_oracle
from top_k import oracle as top_k_oracle

import jax_halfops as ho
from jax_halfops._dot import native
from jax_halfops._dot.layout import Spec

FOLDER = Path(__file__).parents[1] / "data" / "exported"
BATCH = 3  # What the symbolic size is when a program runs.


class Artifact(NamedTuple):
    function: Callable
    operands: list  # Shapes, as `jax.export.symbolic_shape` takes them, and dtypes.
    check: Callable  # Of the results and the operands.


# A program freezes the scratch of each of these: n, k, dtype, and whether to take the largest.
_SELECTIONS = [
    (60, 4, BF16, True),
    (4096, 100, F32, True),
    (4097, 2048, F16, True),
    (9000, 3000, BF16, False),
    (9000, 5000, F16, True),
    (50257, 50, F32, True),
    (300000, 64, BF16, True),
]


def _top_k(*operands):
    top_k = functools.partial(ho.top_k, implementation="native")
    pairs = zip(operands, _SELECTIONS, strict=True)
    results = [top_k(x, k, largest=largest) for x, (_, k, _, largest) in pairs]
    # A few rows, if their number is fixed, get more scratch for a large k.
    return results, top_k(operands[-2], 50, lengths=20), top_k(operands[3][:1], 5000)


def _check_top_k(results, *operands):
    for result, x, (_, k, _, largest) in zip(results[0], operands, _SELECTIONS, strict=True):
        top_k_oracle.assert_same(result, top_k_oracle.expected(x, k, largest=largest))
    top_k_oracle.assert_same(results[1], top_k_oracle.expected(operands[-2], 50, lengths=20))
    top_k_oracle.assert_same(results[2], top_k_oracle.expected(operands[3][:1], 5000))


def _unsorted(x, integers):
    top_k = functools.partial(ho.top_k, sorted=False, implementation="native")
    return top_k(x, 100, lengths=9000), top_k(integers.view(np.int32), 4100, largest=False)


def _check_unsorted(results, x, integers):
    wanted = top_k_oracle.expected(integers.view(np.int32), 4100, largest=False)
    top_k_oracle.assert_same_elements(results[0], top_k_oracle.expected(x, 100, lengths=9000))
    top_k_oracle.assert_same_elements(results[1], wanted)


def _gelu(x, bias, gate):
    return ho.fast_gelu(x, bias, gate=gate, implementation="native")


def _check_gelu(y, x, bias, gate):
    gelu_oracle.assert_matches({"x": x, "bias": bias, "gate": gate}, y, y, {})


def _gelu_gradients(*operands):
    return jax.vjp(_gelu, *operands[:-1])[1](operands[-1])


def _check_gelu_gradients(gradients, *operands):
    named = (dict(zip(("x", "bias", "gate"), x, strict=True)) for x in (operands[:-1], gradients))
    gelu_oracle.assert_gradients_match(next(named), operands[-1], next(named))


def _product(path, shapes, dtype, **options):
    """Takes one path, whichever `batched_dot` would choose for these shapes."""
    return Artifact(
        lambda *operands: getattr(native, path)(*operands, spec=Spec(dtype, **options)),
        [(shape, dtype) for shape in shapes],
        functools.partial(dot_oracle.assert_rounded_once, **options),
    )


def _check_gelu_dot(y, *operands):
    exact = gelu_oracle.value(dot_oracle.product(*operands))
    np.testing.assert_allclose(y, exact, rtol=2**-10, atol=1e-4)


def _both(first, second):
    count = len(first.operands)

    def check(results, *operands):
        first.check(results[0], *operands[:count])
        second.check(results[1], *operands[count:])

    return Artifact(
        lambda *x: (first.function(*x[:count]), second.function(*x[count:])),
        first.operands + second.operands,
        check,
    )


_SIZES = np.int32([5, 130, 0, 70, 9])


def _ragged(*operands):
    signs = map(jax.numpy.sign, operands)
    return ragged_oracle.both_passes(*signs, _SIZES, 1, implementation="native")


def _ragged_with_bias(*operands):
    """Its second product has few tiles and a long k, so it freezes scratch for sums in parts."""
    *signs, lhs, rhs = map(jax.numpy.sign, operands)
    results = ragged_oracle.both_passes_with_bias(*signs, _SIZES, 1, implementation="native")
    return *results, ho.ragged_dot(lhs, rhs, np.int32([3]), implementation="native")


def _check_ragged_with_bias(results, *operands):
    *signs, lhs, rhs = map(np.sign, operands)
    expected = *ragged_oracle.with_bias(*signs, _SIZES, 1), ragged_oracle.product(lhs, rhs, [3])
    ragged_oracle.assert_exact(results, expected)


def _check_ragged(results, *operands):
    ragged_oracle.assert_exact(results, ragged_oracle.all_three(*map(np.sign, operands), _SIZES, 1))


def _whole_routing(x, rows, weights, scores):
    """Some choices fall on each side of the experts."""
    return *map(jax.numpy.sign, (x, rows, weights)), (scores * 2 + 2).astype(np.int32)


def _routing(shapes, dtype):
    options = {"count": 5, "implementation": "native"}
    return Artifact(
        lambda *x: experts_oracle.both_passes(*_whole_routing(*x), **options),
        list(zip(shapes, (dtype, dtype, F32, F32), strict=True)),
        lambda results, *x: ragged_oracle.assert_exact(
            results, experts_oracle.expected(*map(np.asarray, _whole_routing(*x)), count=5)
        ),
    )


def _moe(arrangement, transpose, dtype, activation="silu", tokens="25*b"):
    """Its operands make a layer of `whole_numbers`, with 3 experts and 2 choices."""
    layer = whole_numbers.Layer(25 * BATCH, 16, 72, 3, 2, dtype, arrangement, transpose, activation)
    shapes = {"gate": "3, 16, 72", "up": "3, 16, 72", "w_out": "3, 72, 16", "x": f"{tokens}, 16"}
    shapes |= {"b_gate": "3, 72", "b_up": "3, 72", "b_out": "3, 16", "weights": f"{tokens}, 2"}
    units = {"gate": 128, "b_gate": 128, "up": 1 / 128, "b_up": 1 / 128}

    def whole(*operands):
        *signs, choices, cotangent = (jax.numpy.trunc(x.astype(F32) / 1.5) for x in operands)
        arrays = {name: x * units.get(name, 1) for name, x in zip(shapes, signs, strict=True)}
        arrays = {name: x if name == "weights" else x.astype(dtype) for name, x in arrays.items()}
        return arrays, choices.astype(np.int32) + 1, (cotangent / 16).astype(dtype)

    return Artifact(
        lambda *x: whole_numbers.passes(layer)(*whole(*x)),
        [(shape, F32) for shape in [*shapes.values(), shapes["weights"], shapes["x"]]],
        lambda results, *x: whole_numbers.assert_exact(layer, results, *jax.device_get(whole(*x))),
    )


def _quantized():
    """Both directions, with int4 matrices that the program holds."""
    case = quantized_numbers.Product(quantized_oracle.AWQ, 20 * BATCH, 24, 160, 3)
    _, matrices, *_ = case.draw(np.random.default_rng(0))

    def whole(lhs, cotangent):
        lhs, cotangent = map(jax.numpy.trunc, (lhs, cotangent))
        return lhs, matrices, cotangent, None, np.int32([30, 0, 25]), None

    return Artifact(
        lambda *x: case.run(*whole(*x)),
        [("20*b, 160", BF16), ("20*b, 24", BF16)],
        lambda results, *x: case.assert_exact(results, *jax.device_get(whole(*x))),
    )


_FILTERS = {
    "temperature": F32.type(0.75),
    "top_k": np.int32(300),
    "top_p": F32.type(0.9),
    "min_p": F32.type(0.001),
}
_WORD = np.uint32(0x9E3779B9)


def _sample_arguments(full, rows):
    return {name: full(rows, x) for name, x in _FILTERS.items()}, full((rows, 2), _WORD)


def _sample(logits):
    options, words = _sample_arguments(jax.numpy.full, logits.shape[0])
    tokens = sample_oracle.drawn(logits, options, words)
    return tokens, sample_oracle.filtered(logits, options, "native")


def _check_sample(results, logits):
    options, words = _sample_arguments(np.full, BATCH)
    sample_oracle.assert_filtered(results[1], logits, options)
    sample_oracle.assert_drawn(*results, logits, options, words)


_ACTIVATIONS = [("b, 200, 72", F16), ("72", F16), ("b, 200, 72", F16)]
_SCALED = {"alpha": 0.5, "beta": -2.0}

ARTIFACTS = {
    "jax_halfops_top_k_v1": Artifact(
        _top_k, [(f"b, {n}", dtype) for n, _, dtype, _ in _SELECTIONS], _check_top_k
    ),
    "jax_halfops_top_k_v2": Artifact(
        _unsorted, [("b, 50257", BF16), ("b, 140001", F32)], _check_unsorted
    ),
    "jax_halfops_gelu_v1": Artifact(_gelu, _ACTIVATIONS, _check_gelu),
    "jax_halfops_gelu_backward_v1": Artifact(
        _gelu_gradients, [*_ACTIVATIONS, _ACTIVATIONS[0]], _check_gelu_gradients
    ),
    "jax_halfops_dot_v1": _product(
        "blas", ["b, 40, 24", "b, 40, 16", "b, 24, 16"], F16, transpose_a=True, **_SCALED
    ),
    "jax_halfops_bias_dot_v1": _product("blas", ["1, 8*b, 40", "1, 40, 16", "1, 1, 16"], BF16),
    "jax_halfops_gelu_dot_v1": Artifact(
        functools.partial(native.blas_gelu, spec=Spec(F16)),
        [(shape, F16) for shape in ["1, 8*b, 40", "1, 40, 16", "1, 1, 16"]],
        _check_gelu_dot,
    ),
    "jax_halfops_vector_dot_v1": _both(
        _product("vector", ["b, 1, 40", "b, 40, 21", "1, 1, 21"], F16, **_SCALED),
        _product("vector", ["b, 9, 31", "b, 1, 31"], BF16, transpose_b=True),
    ),
    "jax_halfops_small_dot_v1": _product(
        "small", ["b, 9, 7", "b, 5, 7", "b, 9, 5"], BF16, transpose_b=True, **_SCALED
    ),
    "jax_halfops_resize_v1": _product("padded", ["b, 9, 31", "b, 31, 21"], F16),
    "jax_halfops_staggered_dot_v1": _both(
        _product("staggered_n", ["1, 16*b, 24", "1, 24, 513"], F16),
        _product("staggered_k", ["1, 16*b, 515", "1, 515, 24"], BF16),
    ),
    "jax_halfops_ragged_dot_v1": Artifact(
        _ragged, [(shape, BF16) for shape in ["70*b, 24", "3, 24, 16", "70*b, 16"]], _check_ragged
    ),
    "jax_halfops_ragged_dot_v2": Artifact(
        _ragged_with_bias,
        [(shape, BF16) for shape in ["70*b, 24", "3, 24, 40", "70*b, 40", "3, 40"]]
        + [("4, 1024", F32), ("1, 1024, 8", F32)],
        _check_ragged_with_bias,
    ),
    "jax_halfops_sample_v1": Artifact(_sample, [("b, 5001", BF16)], _check_sample),
    "jax_halfops_order_v1": _routing(["400*b, 3", "800*b, 3", "400*b, 2", "400*b, 2"], F32),
    "jax_halfops_moe_order_v1": _moe("interleaved", False, BF16),
    "jax_halfops_moe_product_v1": _moe("halves", True, BF16, lambda x: jax.nn.silu(x)),
    "jax_halfops_moe_activate_v1": _moe("halves", False, BF16),
    "jax_halfops_moe_activate_backward_v1": _moe("interleaved", True, F16, "gelu"),
    "jax_halfops_moe_sum_of_products_v1": _moe("pair", False, F16),
    "jax_halfops_moe_weight_gradient_v1": _moe("pair", True, BF16),
    "jax_halfops_moe_bias_gradient_v1": _moe("halves", True, F16),
    "jax_halfops_moe_few_tokens_v1": _moe("pair", True, BF16, tokens="9"),
    "jax_halfops_quantized_product_v1": _quantized(),
    "jax_halfops_move_v1": _routing(["9, 16", "27, 16", "9, 3", "9, 3"], BF16),
}


def check(target):
    """Loads a program, runs it, and compares its results with NumPy's."""
    exported = jax.export.deserialize(bytearray((FOLDER / f"{target}.bin").read_bytes()))
    assert f"@{target}(" in exported.mlir_module()
    operands = [
        normal(jax.export.symbolic_shape(shape.replace("b", str(BATCH))), dtype, i)
        for i, (shape, dtype) in enumerate(ARTIFACTS[target].operands)
    ]
    ARTIFACTS[target].check(jax.jit(exported.call)(*operands), *operands)


def _write(target, path):
    function, operands, _ = ARTIFACTS[target]
    scope = jax.export.SymbolicScope()
    structs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in operands
    ]
    # Without the platform check, ROCm and the host layer can run it too.
    checks = (*ho.export_checks(), jax.export.DisabledSafetyCheck.platform())
    export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    path.write_bytes(export(*structs).serialize())
    print(f"wrote {path.name} with jax {jax.__version__}")


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths of this machine.
    FOLDER.mkdir(exist_ok=True)
    for target in ARTIFACTS:
        if not (path := FOLDER / f"{target}.bin").exists():
            _write(target, path)
