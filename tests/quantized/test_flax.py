"""Quantized matrices in Flax's modules, and in saved files."""

import pickle

import jax
import numpy as np
import pytest
from dot.oracle import BF16, wide
from libraries import import_nnx
from moe import whole_numbers as layers

import jax_halfops as ho
from quantized import oracle, whole_numbers
from quantized.oracle import AWQ, GPT_OSS

LAYER = whole_numbers.Layer(layers.Layer(5, 32, 64, 3, 2, BF16, "halves", True), GPT_OSS, AWQ)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_it_is_a_pytree_that_can_be_saved(tmp_path):
    from orbax import checkpoint

    q = whole_numbers.matrices(np.random.default_rng(0), AWQ, (2, 8, 160))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert paths == [".values", ".scales", ".zeros"]
    with checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "q", {"w": q})
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "q", {"w": jax.tree.map(np.zeros_like, q)})["w"]
    for loaded in restored, pickle.loads(pickle.dumps(q)):
        np.testing.assert_array_equal(loaded.dequantize(), oracle.weights(AWQ, q))
    assert "values=None" in repr(jax.tree.map(lambda _: None, q))


def in_nnx(layer, x, frozen):
    nnx = import_nnx()

    class Module(nnx.Module):
        def __init__(self, w_in, w_out):
            self.w_in, self.w_out = nnx.Variable(w_in), nnx.data(w_out)

        def __call__(self, x):
            return layer(x, self.w_in.get_value(), self.w_out)

    return nnx.jit(Module.__call__)(nnx.merge(*nnx.split(Module(**jax.device_put(frozen)))), x)


def in_linen(layer, x, frozen):
    from flax import linen

    class Module(linen.Module):
        @linen.compact
        def __call__(self, x):
            held = (self.variable("frozen", name, frozen.get, name) for name in ("w_in", "w_out"))
            return layer(x, *(each.value for each in held))

    return jax.jit(Module().apply)(Module().init(jax.random.key(0), x), x)


@pytest.mark.parametrize("in_module", [in_nnx, in_linen])
def test_flax_modules_hold_them(in_module):
    arrays, frozen, choices, cotangent = LAYER.draw(np.random.default_rng(0))
    exact = layers.expected(LAYER.plain, arrays, choices, cotangent)
    biases = {"b_in": np.hstack([arrays["b_gate"], arrays["b_up"]]), "b_out": arrays["b_out"]}

    def layer(x, w_in, w_out):
        return ho.moe(x, choices, arrays["weights"], w_in, w_out, **biases, transpose=True)

    np.testing.assert_array_equal(wide(in_module(layer, arrays["x"], frozen)), exact["y"])


@pytest.mark.parametrize("wraps_each_array", [False, True])
def test_a_flax_variable_stands_for_what_it_holds(wraps_each_array):
    nnx = import_nnx()
    q = whole_numbers.matrices(np.random.default_rng(0), AWQ, (1, 8, 32))
    placed = jax.device_put(q)
    rhs = jax.tree.map(nnx.Variable, placed) if wraps_each_array else nnx.Variable(placed)

    def transposed(rhs):
        return ho.ragged_dot(np.eye(32, dtype=BF16), rhs, np.int32([32]), transpose_rhs=True)

    for y in transposed(rhs), jax.jit(transposed)(rhs):
        np.testing.assert_array_equal(wide(y), oracle.weights(AWQ, q)[0].T)
