"""Products on a GPU with no `implementation`, where the estimates choose how each one runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32

import jax_halfops as ho
from ragged import oracle

pytestmark = pytest.mark.gpu

OPTIONS = {"xla_gpu_autotune_level": 0}  # It compiles far sooner.


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n", "groups", "dtype"),
    [
        (300, 7608, 16, 10, F32),
        (1000, 2001, 8, 3, BF16),
        (333, 24, 1034, 2, F16),
        (58, 1728, 64, 78, BF16),
        (1500, 520, 264, 17, BF16),
        (40001, 5, 19, 9, F16),
    ],
)
def test_a_vmap_is_exact(m, k, n, groups, dtype, is_transposed):
    def call(lhs, stored, cotangent, sizes):
        def member(x, w, sizes):
            return ho.ragged_dot(x, w.mT if is_transposed else w, sizes)

        y, pullback = jax.vjp(lambda *x: jax.vmap(member)(*x, sizes), lhs, stored)
        return y, *pullback(cotangent)

    rng, call = np.random.default_rng(0), jax.jit(call, compiler_options=OPTIONS)
    each = [oracle.operands(rng, m, k, n, groups, dtype) for _ in range(3)]
    lhs, rhs, cotangent = map(np.stack, zip(*each, strict=True))
    for _ in range(4):
        sizes = np.stack([oracle.random_sizes(rng, m, groups) for _ in each])
        y, dlhs, drhs = call(lhs, rhs.mT if is_transposed else rhs, cotangent, sizes)
        expected = zip(*map(oracle.all_three, lhs, rhs, cotangent, sizes), strict=True)
        oracle.assert_exact([y, dlhs, drhs.mT if is_transposed else drhs], map(np.stack, expected))


@pytest.mark.parametrize(
    ("m", "k", "n", "groups", "narrow"),
    [
        (8, 32768, 64, 2, jnp.int8),
        (29, 4352, 208, 3, jnp.float8_e4m3fn),
        (32, 1001, 301, 4, jnp.int8),
        (9000, 32, 16, 2, jnp.float8_e4m3fn),
        (13, 784, 1232, 8, jnp.int8),
        (700, 512, 768, 16, jnp.float8_e4m3fn),
    ],
)
def test_one_byte_matrices_are_exact(m, k, n, groups, narrow):
    def call(lhs, rhs, cotangent, sizes):
        y, pullback = jax.vjp(lambda x: ho.ragged_dot(x, rhs, sizes), lhs)
        return y, *pullback(cotangent)

    rng, call = np.random.default_rng(0), jax.jit(call, compiler_options=OPTIONS)
    lhs, rhs, cotangent = oracle.operands(rng, m, k, n, groups)
    for _ in range(4):
        sizes = oracle.random_sizes(rng, m, groups)
        results = call(lhs, rhs.astype(F32).astype(narrow), cotangent, sizes)
        oracle.assert_exact(results, oracle.all_three(lhs, rhs, cotangent, sizes)[:2])
