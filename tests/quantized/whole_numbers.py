"""Products and layers with quantized matrices whose sums are exact, so that one lost term shows."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from dot.oracle import BF16, F16, F32, wide
from moe import oracle as moe_oracle
from moe import whole_numbers as layers
from ragged import oracle as ragged

import jax_halfops as ho
from quantized import oracle
from quantized.oracle import Storage


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _size(rng, most):
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def random_storage(rng):
    """Nine in ten have blocks that the kernels take."""
    format, words = _pick(rng, *oracle.FORMATS), _pick(rng, "uint8", "int32", "runs")
    if format == "mxfp4":
        return Storage(format, scales=_pick(rng, F32, oracle.E8M0), words=words)
    inputs = _pick(rng, 1, 8, 16) if rng.random() < 0.1 else _pick(rng, 32, 64, 128, 256, None)
    block = _pick(rng, 1, 1, 1, 1, 2, 8, 32, 128, 128, None), inputs
    zeros = _pick(rng, None, None, "int8", "uint8", "int32") if format == "int4" else None
    return Storage(format, block, _pick(rng, F32, BF16, F16), words, zeros)


def _as_scales(storage, factors):
    return np.log2(factors) + 127 if storage.format == "mxfp4" else factors


def _signs(rng, storage, shape):
    is_unsigned = storage.format == "mxfp4" or storage.scales == oracle.E8M0
    return 1 if is_unsigned else rng.choice([1, 1, 1, -1], shape)


def matrices(rng, storage, shape):
    """Every code but fp8's fractions and large numbers, at scales of a half, one and two."""
    numbers = oracle.NUMBERS[storage.format]
    is_whole = (numbers % 1 == 0) & (abs(numbers) <= 32)
    codes = np.flatnonzero(is_whole) if storage.format == "fp8" else np.arange(len(numbers))
    blocks = storage.scales_shape(shape)
    factors = _signs(rng, storage, blocks) * 2.0 ** rng.integers(-1, 2, blocks)
    zeros = rng.integers(0, 17, blocks)  # GPTQ's first version can hold 16.
    return oracle.stored(storage, rng.choice(codes, shape), _as_scales(storage, factors), zeros)


def encoded(rng, storage, w):
    """Exactly `w`, whose weights are zero or powers of two: one size in a block, except for fp8."""
    w = wide(w)
    largest = oracle.block_reduce(np.maximum, storage, abs(w))
    steps = 2.0 ** -rng.integers(0, 2 if storage.format == "fp8" else 3, largest.shape)
    units = 1 if storage.format == "fp8" else np.where(largest > 0, largest, 1)
    factors = _signs(rng, storage, largest.shape) * steps * units
    zeros = rng.integers(4, 12, largest.shape) if storage.zeros else np.full(largest.shape, 8)
    numbers = w / storage.per_weight(factors, w.shape)
    numbers += storage.per_weight(zeros, w.shape) * (storage.format == "int4")
    order = np.argsort(table := oracle.NUMBERS[storage.format])
    codes = order[np.searchsorted(table[order], numbers)]
    result = oracle.stored(storage, codes, _as_scales(storage, factors), zeros)
    np.testing.assert_array_equal(oracle.weights(storage, result), w)
    return result


class Product(NamedTuple):
    storage: Storage
    m: int
    outputs: int
    inputs: int
    groups: int
    dtype: np.dtype = BF16
    gives_float32: bool = False
    has_bias: bool = False
    other_groups: int = 0  # Which `group_offset` skips.
    transpose: bool = True  # Only plain arrays can do without.

    def __str__(self):
        return "-".join(map(str, self))

    def draw(self, rng):
        """The operands of `run`."""
        k, n = (self.inputs, self.outputs) if self.transpose else (self.outputs, self.inputs)
        return (
            ragged.whole(rng, (self.m, k), self.dtype),
            matrices(rng, self.storage, (self.groups, self.outputs, self.inputs)),
            ragged.whole(rng, (self.m, n), F32 if self.gives_float32 else self.dtype),
            ragged.whole(rng, (self.groups, n), F32, 3000) if self.has_bias else None,
            ragged.random_sizes(rng, self.m, self.groups + self.other_groups),
            np.int32(rng.integers(self.other_groups + 1)) if self.other_groups else None,
        )

    def run(self, lhs, rhs, cotangent, bias, sizes, offset, implementation="native"):
        """The result and the rows' gradient."""
        options = {"bias": bias, "transpose_rhs": self.transpose, "implementation": implementation}
        y, pullback = jax.vjp(
            lambda lhs: ho.ragged_dot(lhs, rhs, sizes, None, cotangent.dtype, offset, **options),
            lhs,
        )
        return y, *pullback(cotangent)

    def expected(self, lhs, rhs, cotangent, bias, sizes, offset):
        w, groups = oracle.weights(self.storage, rhs), (sizes, offset or 0)
        w = w.mT if self.transpose else w
        y = ragged.product(lhs, w, *groups)
        if bias is not None:
            y += ragged.product(np.ones((len(lhs), 1)), bias[:, None], *groups)
        return y, ragged.product(cotangent, w.mT, *groups)

    def assert_exact(self, results, *operands):
        dtypes = F32 if self.gives_float32 else self.dtype, self.dtype
        for x, exact, dtype in zip(results, self.expected(*operands), dtypes, strict=True):
            assert x.dtype == dtype
            np.testing.assert_array_equal(
                wide(x), wide(exact.astype(dtype)), str(self), strict=True
            )


def random_product(rng, most_rows=4000, widest=700):
    storage = _pick(rng, *oracle.PLAIN) if rng.random() < 0.15 else random_storage(rng)
    is_aligned = rng.random() < 0.9
    units = (8, 16) if is_aligned else (1, 1)
    outputs, inputs = (
        x * _size(rng, widest // x) for x in (units[0], 32 if storage.is_packed else units[1])
    )
    return Product(
        *(storage, _size(rng, most_rows), outputs, inputs, _size(rng, 20), _pick(rng, BF16, F16)),
        *(rng.random() < 0.1, rng.random() < 0.4, _pick(rng, 0, 0, 3)),
        transpose=storage.scales is not None or rng.random() < 0.5,
    )


class Layer(NamedTuple):
    """A `moe.whole_numbers.Layer` with frozen matrices. None leaves them plain."""

    plain: layers.Layer
    w_in: Storage | None
    w_out: Storage | None

    def __str__(self):
        return "-".join(map(str, [*self.plain[:7], self.w_in, self.w_out]))

    def draw(self, rng):
        """The operands of `run`."""
        arrays, choices, cotangent = layers.draw(rng, self.plain)
        gate, up, w_out = (arrays[name].mT for name in ("gate", "up", "w_out"))
        w_in = {
            "no gate": gate,
            "pair": (gate, up),
            "halves": np.concatenate([gate, up], 1),
            "interleaved": np.stack([gate, up], 2).reshape(len(gate), -1, self.plain.d),
        }[self.plain.arrangement]

        def encode(storage, w):
            return jax.tree.map(functools.partial(encoded, rng, storage), w) if storage else w

        frozen = {"w_in": encode(self.w_in, w_in), "w_out": encode(self.w_out, w_out)}
        return arrays, frozen, choices, cotangent

    def run(self, arrays, frozen, choices, cotangent, implementation="native"):
        """The result and the gradients, and the result of a call that is not differentiated."""

        def call(arrays, choices):
            given = moe_oracle.arranged(arrays, self.plain.arrangement, transpose=True) | frozen
            options = {"activation": self.plain.activation, "implementation": implementation}
            return ho.moe(experts=choices, **given, **options)

        results = moe_oracle.both_passes(call, arrays, choices, cotangent)
        unused = ("gate", "up", "w_out")
        return {name: x for name, x in results.items() if name not in unused}, call(arrays, choices)

    def assert_exact(self, results, arrays, _frozen, choices, cotangent):
        exact = layers.expected(self.plain, arrays, choices, cotangent)
        for name, x in [*results[0].items(), ("y", results[1])]:
            assert np.isfinite(exact[name]).all(), self
            np.testing.assert_array_equal(wide(x), exact[name], f"{name} of {self}", strict=True)


def random_layer(rng, most_tokens=3000, widest=400):
    w_in = random_storage(rng)
    w_in, w_out = _pick(
        rng, *[(w_in, w_in)] * 7, (w_in, random_storage(rng)), (w_in, None), (None, w_in)
    )
    is_packed = any(x and x.is_packed for x in (w_in, w_out))
    alignment = 32 if is_packed else _pick(rng, 1, 8, *[16] * 8)
    plain = layers.random_layer(rng, most_tokens, widest, alignment)._replace(transpose=True)
    if w_in and w_in.format != "fp8" and plain.arrangement in ("halves", "interleaved"):
        w_in = w_in._replace(block=(1, w_in.block[1]))  # Gates and up weights differ too much.
    return Layer(plain, w_in, w_out)


def check(rng, case, implementation="native", draws=1):
    """Of a `Product` or a `Layer`."""
    call = jax.jit(functools.partial(case.run, implementation=implementation))
    for _ in range(draws):
        operands = case.draw(rng)
        case.assert_exact(call(*operands), *operands)
