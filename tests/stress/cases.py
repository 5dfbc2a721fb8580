"""Calls of each op, with their inputs and oracles: listed to reach every kernel, or at random."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
from dense import oracle as dense_oracle
from dot import oracle as dot_oracle
from dot.calls import native_dot, run
from dot.oracle import BF16, F16, F32, TRANSPOSES
from dot.shapes import SMALL_SHAPES, SMALL_VARIANTS, VECTOR_SHAPES
from dot_general import oracle as dot_general_oracle
from experts import oracle as experts_oracle
from gelu import oracle as gelu_oracle
from gelu.shapes import LAYOUTS
from moe import whole_numbers
from quantized import oracle as quantized_oracle
from quantized.whole_numbers import Layer as QuantizedLayer
from quantized.whole_numbers import Product
from ragged import oracle as ragged_oracle
from sample import oracle as sample_oracle
from top_k import oracle as top_k_oracle
from top_k.shapes import SHAPES

import jax_halfops as ho
from jax_halfops._core import extension
from jax_halfops._dot import native
from jax_halfops._moe import api as moe_api
from jax_halfops._quantized import native as quantized_native
from jax_halfops._ragged.native import TARGET as RAGGED_TARGET
from jax_halfops._ragged.native import Kernel

DTYPES = [F16, BF16, F32]
HAS_FUSED_DENSE, HAS_RAGGED = (x in extension.TARGETS for x in (native.BIAS_TARGET, RAGGED_TARGET))
NO_GRAPHS = {"xla_gpu_graph_min_graph_size": 1 << 30}


@dataclasses.dataclass
class Case:
    name: str
    function: Callable
    draw: Callable  # From a NumPy generator to a tuple of inputs.
    check: Callable  # Takes the results, then the inputs.
    may_call_blas: bool = False
    rereads_result: bool = False  # Whether our kernel reads what BLAS wrote in the same call.

    @functools.cached_property
    def jitted(self):
        return jax.jit(self.function, compiler_options=NO_GRAPHS)

    def compare(self, rng, count=1):
        """Checks `count` different inputs against the oracle, with one compilation."""
        drawn = [self.draw(rng) for _ in range(count)]
        try:
            results = jax.device_get([self.jitted(*inputs) for inputs in drawn])
            for inputs, each in zip(drawn, results, strict=True):
                self.check(each, *inputs)
        except Exception as error:
            error.add_note(f"in {self.name}")
            raise


def pick(rng, *options):
    return options[rng.integers(len(options))]


def top_k(rows, n, k, dtype, largest=True, hidden=False, is_sorted=True, axis=-1):
    options = {"largest": largest, "axis": axis}
    call = functools.partial(ho.top_k, k=k, sorted=is_sorted, implementation="native", **options)
    unsorted = functools.partial(top_k_oracle.assert_same_elements, axis=axis)

    @functools.cache
    def families(seed):
        return np.stack(list(top_k_oracle.hard_rows(n, k, dtype, seed).values()))

    def draw(rng):
        hard = families(rng.integers(1 << 30) if n < 2000 else 0)
        x = hard[rng.integers(len(hard), size=rows)]
        x = pick(rng, x, np.roll(x, rng.integers(n), 1), rng.permuted(x, axis=1))
        lengths = rng.integers(-2, pick(rng, k, n) + 3, rows, np.int32) if hidden else None
        return np.moveaxis(x, 1, axis), lengths

    return Case(
        f"top_k({rows=}, {n=}, {k=}, {dtype}, {largest=}, {hidden=}, {is_sorted=}, {axis=})",
        lambda x, lengths: call(x, lengths=lengths),
        draw,
        lambda results, x, lengths: (top_k_oracle.assert_same if is_sorted else unsorted)(
            results, top_k_oracle.expected(x, k, lengths=lengths, **options)
        ),
    )


def gelu(layout, dtype, names=("x", "bias"), approximate=True, wrt=None):
    batch, _, n = layout

    def both_passes(inputs, cotangent):
        def forward(moving):
            operands = inputs | moving
            return ho.fast_gelu(**operands, approximate=approximate, implementation="native")

        y, pullback = jax.vjp(forward, {name: inputs[name] for name in wrt or names})
        return y, *pullback(cotangent)

    def draw(rng):
        def normal(shape, scale=1):
            return (scale * rng.standard_normal(shape, np.float32)).astype(BF16).astype(dtype)

        inputs = {name: normal((batch, 1, n) if name == "bias" else layout) for name in names}
        x = inputs["x"] = normal(layout, pick(rng, 1e-4, 1, 1, 4, 300))
        if rng.random() < 0.25:
            x.flat[rng.integers(x.size, size=4)] = [np.nan, np.inf, -np.inf, -0.0]
        return inputs, normal(layout)

    def check(results, inputs, cotangent):
        with np.errstate(invalid="ignore"):
            gelu_oracle.assert_matches(inputs, cotangent, *results, approximate)

    name = f"gelu({layout}, {dtype}, {names}, {approximate=}, {wrt=})"
    return Case(name, both_passes, draw, check)


def _factors(rng, dtype, shapes):
    """Values that bfloat16 holds exactly, so that TensorFloat-32 rounds none of them."""
    make = pick(
        rng,
        rng.standard_normal,
        lambda shape: rng.integers(-2, 3, shape),
        lambda shape: rng.standard_normal(shape) * (rng.random(shape) < 0.1),
        lambda shape: rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 3, (*shape[:-1], 1)),
    )
    return [make(shape).astype(np.float32).astype(BF16).astype(dtype) for shape in shapes]


def dot(path, batches, m, n, k, transposes, dtype, result=None, c_shape=None, **scalars):
    """`path` forces one of the native paths; None leaves the choice to batched_dot."""
    result = result or dtype
    options = {"transpose_a": transposes[0], "transpose_b": transposes[1], **scalars}
    shapes = [x.shape for x in dot_oracle.operands([[b] for b in batches], m, n, k, transposes)]
    if path:
        function = functools.partial(run, path, dtype=result)
    else:
        function = functools.partial(native_dot, preferred_element_type=result)
    return Case(
        f"dot({path}, {batches}, {m=}, {n=}, {k=}, {dtype}, {result}, {c_shape=}, {options})",
        lambda *arrays: function(*arrays, **options),
        lambda rng: (
            *_factors(rng, dtype, shapes),
            *_factors(rng, result, [c_shape] * bool(c_shape)),
        ),
        functools.partial(dot_oracle.assert_rounded_once, **options),
        may_call_blas=path not in ("small", "vector"),
    )


def dense(m, n, k, dtype):
    def check(y, x, w, bias):
        # The product may be rounded before the bias, so that sets the scale of the error.
        scale = np.abs(dot_oracle.product(x, w)).max() + np.abs(dot_oracle.wide(bias)).max()
        exact = gelu_oracle.value(dot_oracle.product(x, w, bias))
        dense_oracle.assert_close(np.append(y, scale).astype(y.dtype), np.append(exact, scale))

    return Case(
        f"dense({m=}, {n=}, {k=}, {dtype})",
        lambda *arrays: ho.dense(*arrays, activation="gelu", implementation="native"),
        lambda rng: tuple(_factors(rng, dtype, [(m, k), (k, n), (n,)])),
        check,
        may_call_blas=True,
    )


def fused_dense(batches, m, n, k, dtype):
    """dense's single call, whatever the size. Half of all inputs hold an infinity."""
    shapes = [(batches[0], m, k), (batches[1], k, n), (1, 1, n)]

    def draw(rng):
        operands = [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]
        x = pick(rng, *operands)
        x.flat[rng.integers(x.size)] = pick(rng, 1, 1, np.inf, -np.inf)
        return operands

    name = f"fused_dense({batches}, {m=}, {n=}, {k=}, {dtype})"
    function, check = dense_oracle.fused, dense_oracle.assert_matches
    return Case(name, function, draw, check, may_call_blas=True, rereads_result=True)


def resize(shape, rows, columns, dtype):
    """The padded path's copy, by itself."""

    def check(y, x):
        padded = np.pad(dot_oracle.wide(x), [(0, 0), (0, rows), (0, columns)])
        dot_oracle.assert_equal(y, padded[:, :rows, :columns])

    return Case(
        f"resize({shape}, {rows=}, {columns=}, {dtype})",
        lambda x: native._resize(x, rows, columns),
        lambda rng: _factors(rng, dtype, [shape]),
        check,
    )


def ragged(m, k, n, groups, dtype, result=None, kernel=Kernel.FASTEST, has_bias=False):
    """The three kinds of the custom call, among three more groups than take part."""

    def draw(rng):
        sizes = ragged_oracle.random_sizes(rng, m, groups + 3)
        # In the shape that the kernel takes, as initcheck does not see what XLA's kernels write.
        offset = np.full(groups, rng.integers(-1, 5), np.int32)
        operands = ragged_oracle.operands(rng, m, k, n, groups, dtype)
        biases = ragged_oracle.biases_of_three_kinds(rng, operands[1]) if has_bias else []
        return *operands, sizes, offset, *biases

    return Case(
        f"ragged({m=}, {k=}, {n=}, {groups=}, {dtype}, {result}, {kernel.name}, {has_bias=})",
        functools.partial(ragged_oracle.three_kinds, dtype=result or dtype, kernel=kernel),
        draw,
        lambda results, *x: ragged_oracle.assert_exact(
            results, ragged_oracle.expected_of_three_kinds(*x)
        ),
    )


def moe(layer, kernel=Kernel.FASTEST):
    """Both passes of the whole layer."""

    def function(*operands):
        with mock.patch.object(moe_api, "Spec", functools.partial(moe_api.Spec, kernel=kernel)):
            return whole_numbers.passes(layer)(*operands)

    return Case(
        f"moe({layer}, {kernel.name})",
        function,
        lambda rng: whole_numbers.draw(rng, layer),
        functools.partial(whole_numbers.assert_exact, layer),
    )


def quantized(case, kernel=Kernel.FASTEST):
    """Both passes of a `Product` or a `Layer` of `quantized.whole_numbers`."""
    call = functools.partial(quantized_native.call, kernel=kernel)

    def function(*operands):
        with mock.patch.object(moe_api, "Spec", functools.partial(moe_api.Spec, kernel=kernel)):
            return case.run(*operands)

    class Lowered(Case):
        """A product chooses its kernel as it is lowered."""

        def compare(self, rng, count=1):
            with mock.patch.object(quantized_native, "call", call):
                super().compare(rng, count)

    return Lowered(f"quantized({case!r}, {kernel.name})", function, case.draw, case.assert_exact)


def experts(tokens, k, width, count, dtype):
    """Both passes of dispatch and of combine."""
    return Case(
        f"experts({tokens=}, {k=}, {width=}, {count=}, {dtype})",
        functools.partial(experts_oracle.both_passes, count=count, implementation="native"),
        lambda rng: experts_oracle.operands(rng, [tokens], k, width, count, dtype),
        lambda results, *x: ragged_oracle.assert_exact(
            results, experts_oracle.expected(*x, count=count)
        ),
    )


def sample(rows, n, dtype):
    """The tokens for given random words, the filtered logits, and the tokens for a key."""

    def calls(logits, options, words):
        key = jax.random.wrap_key_data(words[0])
        return (
            sample_oracle.drawn(logits, options, words),
            sample_oracle.filtered(logits, options, "native"),
            ho.sample(key, logits, **options, implementation="native"),
        )

    def draw(rng):
        hard = np.stack(list(sample_oracle.hard_rows(n, dtype, rng.integers(1 << 30)).values()))
        words = rng.integers(2**32, size=(rows, 2), dtype=np.uint32)
        return rng.choice(hard, rows), sample_oracle.random_options(rng, rows, n), words

    def check(results, logits, options, words):
        tokens, filtered, keyed = results
        sample_oracle.assert_filtered(filtered, logits, options)
        sample_oracle.assert_drawn(tokens, filtered, logits, options, words)
        assert (dot_oracle.wide(filtered)[np.arange(rows), keyed] > -np.inf).all()

    return Case(f"sample({rows=}, {n=}, {dtype})", calls, draw, check)


def one_of_each():
    """Every custom call, and each op's kernels that use scratch."""
    return [
        top_k(5, 61, 6, F16),
        top_k(3, 40001, 70, BF16, hidden=True),
        top_k(2, 20000, 4100, F32, largest=False),
        gelu((1, 2100, 72), BF16, ("x", "bias", "gate")),
        dot(None, (19, 19), 33, 17, 20, TRANSPOSES[1], F16),
        dot(None, (2, 2), 128, 256, 512, TRANSPOSES[0], BF16),
        dot("padded", (1, 1), 65, 131, 77, TRANSPOSES[2], F16, c_shape=(1, 65, 131), beta=0.5),
        dot("staggered_n", (1, 1), 48, 522, 24, TRANSPOSES[1], F16),
        dot("staggered_k", (1, 1), 48, 24, 513, TRANSPOSES[0], BF16),
        dot("vector", (3, 3), 1, 77, 300, TRANSPOSES[0], F16),
        dense(64, 256, 128, F16),
        *[fused_dense((1, 1), 64, 256, 128, F16)] * HAS_FUSED_DENSE,
        *[ragged(700, 136, 264, 5, BF16)] * HAS_RAGGED,
        experts(1100, 3, 16, 40, BF16),
        *[moe(whole_numbers.Layer(300, 72, 136, 3, 2, BF16, "pair"))] * HAS_RAGGED,
        *[moe(whole_numbers.Layer(9, 520, 40, 3, 2, BF16))] * HAS_RAGGED,
        *[quantized(Product(quantized_oracle.AWQ, 90, 136, 160, 3))] * HAS_RAGGED,
        sample(2, 40001, BF16),
    ]


def listed():
    """Every kernel and both sides of each boundary, on a device of a few multiprocessors."""
    cases = one_of_each()
    for i, (n, k) in enumerate(SHAPES):
        for j, dtype in enumerate([(F16, BF16)[i % 2], F32]):
            rows = (2, 9)[(i + j) % 2] if n < 60_000 else 1
            cases.append(top_k(rows, n, k, dtype, largest=i % 3 > 0, hidden=i % 5 == j))
    cases += [top_k(1, 600_001, 999, dtype) for dtype in (BF16, F32)]  # Larger than the L2 cache.
    for n, k in [(3000, 100), (40001, 70), (140_001, 4100)]:
        cases += [top_k(2, n, k, dtype, hidden=True, is_sorted=False) for dtype in (BF16, F32)]
    variants = itertools.product(
        DTYPES, [("x",), ("x", "gate"), ("x", "bias"), ("x", "bias", "gate")], [True, False]
    )
    for dtype, names, approximate in variants:
        cases.append(gelu((1, 131, 75), dtype, names, approximate))
        if "bias" in names:
            cases.append(gelu((30, 3, 5), dtype, names, approximate))
    for layout, dtype in zip(LAYOUTS, itertools.cycle(DTYPES)):
        cases.append(gelu(layout, dtype))
    for i, (batch, *sizes) in enumerate(SMALL_SHAPES):
        for j, transposes in enumerate(TRANSPOSES):
            dtype, result = (F16, BF16)[(i + j) % 2], (None, None, F32)[(i + j) % 3]
            c_shape = (batch, *sizes[:2]) if (i + j) % 4 == 0 else None
            cases.append(dot("small", (batch, batch), *sizes, transposes, dtype, result, c_shape))
    # Enough products to fill the device, so that blocks take large shares.
    full = [(5, 197, 197, 40), (5, 150, 256, 24), (5, 130, 40, 197), (100, 31, 9, 121)]
    for (batch, *sizes), transposes in zip(full, TRANSPOSES, strict=True):
        cases.append(dot("small", (batch, batch), *sizes, transposes, F16))
    for transposes, dtype in itertools.product(TRANSPOSES, (F16, BF16)):
        for batch, *sizes in SMALL_VARIANTS:
            cases.append(dot("small", (batch, batch), *sizes, transposes, dtype))
    for batch, outputs, k in VECTOR_SHAPES:
        for transposes in TRANSPOSES[::3]:
            cases.append(dot("vector", (batch, batch), 1, outputs, k, transposes, F16))
            cases.append(dot("vector", (batch, batch), outputs, 1, k, transposes, BF16))
    for dtype, result in [(F16, None), (BF16, F32), (F32, BF16)]:
        cases += [
            ragged(600, 72, 136, 40, dtype, result, kernel, has_bias=True)
            for kernel in (Kernel.SM90, Kernel.PIPELINED)
        ]
        cases.append(ragged(150, 13, 71, 3, dtype, result, has_bias=True))
    for kernel in (Kernel.DIRECT, Kernel.PIPELINED, Kernel.SM90):  # Sums in parts, and in runs.
        cases += [ragged(*x, 1, BF16, None, kernel) for x in [(9, 26_000, 8), (2500, 8, 8)]]
    cases.append(ragged(9000, 1032, 1096, 9, BF16))  # So large that workers claim their tiles.
    for kernel in (Kernel.DIRECT, Kernel.PIPELINED, Kernel.SM90):
        for options in [(F16, "interleaved", False), (BF16, "pair", True)]:
            cases.append(moe(whole_numbers.Layer(300, 72, 136, 3, 2, *options), kernel))
    for options in [(BF16, "halves", True), (F16, "pair", True), (F16, "interleaved", False)]:
        cases.append(moe(whole_numbers.Layer(9, 72, 40, 3, 2, *options)))
    storages = [getattr(quantized_oracle, x) for x in ("GPT_OSS", "KIMI", "DEEPSEEK", "BY_ROWS")]
    for kernel in (Kernel.PIPELINED, Kernel.SM90):
        for storage, dtype in itertools.product(storages, (F16, BF16)):
            cases.append(quantized(Product(storage, 90, 72, 288, 2, dtype), kernel))
    plain = whole_numbers.Layer(150, 160, 96, 3, 2, BF16, "halves", True)
    cases.append(quantized(QuantizedLayer(plain, storages[0], storages[0]), Kernel.SM90))
    cases += [
        sample(rows, n, dtype) for rows, n in [(20, 61), (20, 5003), (3, 70001)] for dtype in DTYPES
    ]
    cases += [experts(37, 5, width, 300, dtype) for width in (24, 77) for dtype in DTYPES]
    cases.append(fused_dense((1, 3), 40, 72, 24, BF16))
    for transposes, dtype in zip(TRANSPOSES, itertools.cycle(DTYPES)):
        cases.append(dot("padded", (3, 1), 37, 150, 9, transposes, dtype))
    return [*cases, resize((3, 37, 150), 40, 192, F16), resize((3, 40, 192), 37, 149, F32)]


def _size(rng, most):
    """From 1 to `most`, evenly in the logarithm, and often at or beside a power of two."""
    size = int(np.exp(rng.uniform(0, np.log(most + 1))))
    beside = (1 << size.bit_length() - 1) + rng.integers(-1, 2)
    return int(np.clip(pick(rng, size, size, beside), 1, most))


def _random_top_k(rng):
    n = _size(rng, pick(rng, 5000, 300_000))
    k = pick(rng, _size(rng, n), _size(rng, n), n + 1 - _size(rng, n))
    flags = [bool(rng.random() < chance) for chance in (0.5, 0.3, 0.7)]
    rows, dtype = _size(rng, 200_000 // n + 1), pick(rng, *DTYPES * 2, *top_k_oracle.INTEGERS)
    return top_k(rows, n, k, dtype, *flags, axis=pick(rng, 0, -1, -1, -1, -1))


def _random_gelu(rng):
    n = _size(rng, 6000)
    rows = _size(rng, 100_000 // n)
    batch = pick(rng, 1, _size(rng, 100_000 // (rows * n)))
    names = ("x", *pick(rng, (), ("bias",), ("bias",), ("gate",), ("bias", "gate")))
    wrt = pick(rng, None, [pick(rng, *names)])
    return gelu((batch, rows, n), pick(rng, *DTYPES), names, pick(rng, True, False), wrt)


def _random_dot(rng):
    m, n, k = (_size(rng, 300) for _ in range(3))
    if rng.random() < 0.25:
        long = _size(rng, 3000)
        m, n, k = pick(rng, (1, n, long), (m, 1, long), (1, long, k), (long, 1, k))
    batch = _size(rng, max(1, 60_000 // (m * k + k * n + m * n)))
    return dot(
        pick(rng, None, None, None, "padded", "blas"),
        pick(rng, (batch, batch), (batch, batch), (1, batch), (batch, 1)),
        *(m, n, k),
        transposes=pick(rng, *TRANSPOSES),
        dtype=pick(rng, F16, BF16, *DTYPES),
        result=pick(rng, None, None, F32),
        c_shape=pick(rng, None, None, (batch, m, n), (1, m, n), (1, 1, n)),
        alpha=pick(rng, 1, 1, -0.75),
        beta=pick(rng, 1, 0.3),
    )


def _random_dot_general(rng):
    dtype, shuffled = pick(rng, *DTYPES), pick(rng, False, True)
    operands, numbers, (a, b, c) = dot_general_oracle.contraction(
        rng, dtype, shuffled=shuffled, longest=10
    )
    options = {"preferred_element_type": F32, "implementation": "native"}
    return Case(
        f"dot_general({a},{b}->{c}, {[x.shape for x in operands]}, {dtype})",
        functools.partial(ho.dot_general, dimension_numbers=numbers, **options),
        lambda rng: tuple(rng.integers(-8, 9, x.shape).astype(dtype) for x in operands),
        lambda y, *x: dot_oracle.assert_equal(
            y, np.einsum(f"{a},{b}->{c}", *map(dot_oracle.wide, x))
        ),
    )


def _random_dense(rng):
    if rng.random() < 0.5 and HAS_FUSED_DENSE:
        sizes = (8 * _size(rng, 32) for _ in range(3))
        return fused_dense(pick(rng, (1, 1), (2, 2), (1, 2)), *sizes, pick(rng, F16, BF16))
    multiple = pick(rng, 1, 8)
    return dense(*(multiple * _size(rng, 256 // multiple) for _ in range(3)), pick(rng, *DTYPES))


def random_ragged(rng):
    multiple = pick(rng, 1, 8, 8, 8, 8, 8)
    k, n = (multiple * _size(rng, 1400 // multiple) for _ in range(2))
    most = min(4000, 1_000_000 // (k + n))
    m = pick(rng, _size(rng, most), int(rng.integers(1, most)))
    groups = _size(rng, min(300, 2_000_000 // (k * n)))
    if rng.random() < 0.2:  # One long side and two narrow ones, so that sums are cut into parts.
        sides = [_size(rng, 40_000 // multiple), *(_size(rng, 40 // multiple) for _ in range(2))]
        (m, k, n), groups = (multiple * int(x) for x in rng.permutation(sides)), _size(rng, 12)
    dtype = pick(rng, F16, BF16, F16, BF16, F32)
    result = pick(rng, None, None, *([F16, BF16] if dtype == F32 else [F32]))
    kernel = pick(rng, Kernel.SM90, Kernel.SM90, *Kernel)
    return ragged(m, k, n, groups, dtype, result, kernel, has_bias=rng.random() < 0.5)


def _random_ragged_dot(rng):
    """The public function and its gradients, which pad odd widths and route by dtype."""
    m, k, n, groups = (_size(rng, most) for most in (1000, 200, 200, 20))
    dtype = pick(rng, *DTYPES)

    def draw(rng):
        sizes = ragged_oracle.random_sizes(rng, m, groups)
        return *ragged_oracle.operands(rng, m, k, n, groups, dtype), sizes

    return Case(
        f"ragged_dot({m=}, {k=}, {n=}, {groups=}, {dtype})",
        ragged_oracle.both_passes,
        draw,
        lambda results, *x: ragged_oracle.assert_exact(results, ragged_oracle.all_three(*x)),
    )


def _random_experts(rng):
    k, width = _size(rng, 16), pick(rng, 1, 8) * _size(rng, 300)
    return experts(
        _size(rng, 300_000 // (k * width)), k, width, _size(rng, 1500), pick(rng, *DTYPES)
    )


def _random_sample(rng):
    n = _size(rng, pick(rng, 5000, 100_000))
    return sample(_size(rng, min(50, 100_000 // n + 1)), n, pick(rng, *DTYPES))


def at_random(rng):
    rare = _random_dense, _random_dot_general, _random_ragged_dot, _random_experts, _random_sample
    return pick(rng, *[_random_top_k, _random_gelu, _random_dot] * 3, *rare)(rng)
