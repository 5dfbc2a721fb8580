"""top_k by NumPy's stable sort on float64, and rows that are hard on a selection."""

import jax.numpy as jnp
import numpy as np

DTYPES = ("bfloat16", "float16", "float32")
INTEGERS = ("int16", "uint16", "int32", "uint32")


def _extremes(dtype):
    return (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)


def expected(x, k, *, axis=-1, largest=True, lengths=None):
    x = np.moveaxis(np.asarray(x), axis, -1)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    sign = np.where(np.signbit(wide), -1.0, 1.0)
    # Finite half and single floats leave room in float64 to place the special values.
    score = np.select(
        [np.isnan(wide), np.isinf(wide), wide == 0],
        [sign * 1e301, sign * 1e300, sign * 1e-300],
        wide,
    )
    score = -score if largest else score
    n = x.shape[-1]
    if lengths is not None:
        score = np.where(np.arange(n) < np.asarray(lengths)[..., None], score, np.inf)
    indices = np.argsort(score, axis=-1, kind="stable")[..., :k]
    hidden = np.take_along_axis(score, indices, -1) == np.inf
    values = np.take_along_axis(x, indices, -1)
    if lengths is not None:
        values[hidden] = _extremes(x.dtype)[not largest]
    indices = np.where(hidden, n, indices).astype(np.int32)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def assert_same(actual, wanted, label=""):
    """Equal indices, and values equal to the bit."""
    values, indices = map(np.asarray, actual)
    assert (values.dtype, indices.dtype) == (wanted[0].dtype, np.int32)
    np.testing.assert_array_equal(indices, wanted[1], label, strict=True)
    bits = f"uint{8 * values.itemsize}"
    np.testing.assert_array_equal(values.view(bits), wanted[0].view(bits), label, strict=True)


def assert_same_elements(actual, wanted, label="", axis=-1):
    """In any order, but with the slots left over still last."""
    pairs = [[np.moveaxis(np.asarray(x), axis, -1) for x in pair] for pair in (actual, wanted)]
    by_index = [
        [np.take_along_axis(x, np.argsort(pair[1], kind="stable"), -1) for x in pair]
        for pair in pairs
    ]
    assert_same(*by_index, label)
    is_repeated = pairs[1][1][..., 1:] == pairs[1][1][..., :-1]
    np.testing.assert_array_equal(pairs[0][1][..., 1:] == pairs[0][1][..., :-1], is_repeated)


def hard_rows(n, k, dtype, seed=0):
    """One row of each family, by name. Integers get the bits of floats, and of their extremes."""
    if jnp.dtype(dtype).kind in "iu":
        rows = hard_rows(n, k, f"float{8 * jnp.dtype(dtype).itemsize}", seed)
        low, high = _extremes(jnp.dtype(dtype))
        ends = np.random.default_rng(seed).choice([low, low + 1, 0, high - 1, high], n)
        return {"extremes": ends.astype(dtype)} | {name: x.view(dtype) for name, x in rows.items()}
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal(n)
    info = jnp.finfo(dtype)
    tiny, huge = float(info.smallest_subnormal), float(info.max)
    specials = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, huge, -huge, 1.0]

    def scattered(count, value, rest):
        row = np.full(n, rest, np.float64)
        row[rng.choice(n, min(n, count), replace=False)] = value
        return row

    rows = {
        "normal": normal,
        "constant": np.full(n, 1.5),
        "ascending": np.sort(normal),
        "descending": -np.sort(normal),
        "narrow range": 10 + 0.1 * normal,
        "last bits only": -1 - float(info.eps) * rng.integers(0, 200, n),
        "half zero": np.maximum(normal, 0),
        "nearly all -inf": scattered(k // 2 + 1, 3.0, -np.inf),
        # The k-th value is shared by elements in far-apart groups and blocks, and only some win.
        "straddling ties": scattered(2 * k, 1.0, 0.0) + scattered(k // 3, 2.0, 0.0),
        "best at both ends": np.abs(np.arange(n) - n / 2) / n,
        "special values": rng.choice(specials, n),
        "signed zeros": rng.choice([0.0, -0.0], n),
    }
    rows = {name: row.astype(jnp.dtype(dtype)) for name, row in rows.items()}
    # All bits set is the very worst key, which padding inside a kernel must not displace.
    rows["worst NaN"] = np.full(n * info.bits // 8, 0xFF, np.uint8).view(jnp.dtype(dtype))
    return rows
