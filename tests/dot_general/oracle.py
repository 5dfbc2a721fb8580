"""Random contractions, and their answers by NumPy's einsum."""

import numpy as np
from dot.oracle import integers, wide


def contraction(rng, dtype, *, shuffled, longest=5):
    """Whole-number operands, their dimension numbers, and the same as einsum subscripts."""
    letters = iter("abcdefgh")
    batch, left, right, summed = ([next(letters) for _ in range(n)] for n in rng.integers(0, 3, 4))
    sizes = dict(zip("abcdefgh", rng.integers(1, longest + 1, 8).tolist(), strict=True))
    names = [batch + (x + summed if rng.integers(2) else summed + x) for x in (left, right)]
    if shuffled:
        names = [rng.permutation(x).tolist() for x in names]
    pairs = rng.permutation(summed).tolist()
    numbers = [[[x.index(name) for name in group] for x in names] for group in (pairs, batch)]
    result = batch + [name for x in names for name in x if name in left + right]
    operands = [integers([sizes[name] for name in x], dtype, i) for i, x in enumerate(names)]
    return operands, numbers, ["".join(x) for x in (*names, result)]


def both_passes(lhs, rhs, cotangent, subscripts):
    a, b, c = subscripts
    lhs, rhs, cotangent = map(wide, (lhs, rhs, cotangent))
    return (
        np.einsum(f"{a},{b}->{c}", lhs, rhs),
        np.einsum(f"{c},{b}->{a}", cotangent, rhs),
        np.einsum(f"{a},{c}->{b}", lhs, cotangent),
    )
