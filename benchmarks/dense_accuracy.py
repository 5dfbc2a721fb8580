"""Prints the error of dense's GELU, and of its peers, on all 65,536 inputs of each half type."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from tests import gelu_oracle as oracle

_ROWS, _DEPTH = 512, 8  # A product for which dense is one call.


def _through_dense(inputs: np.ndarray) -> jax.Array:
    """The inputs are the bias of a product of zeros."""
    x, w = (jnp.zeros(shape, inputs.dtype) for shape in [(_ROWS, _DEPTH), (_DEPTH, inputs.size)])
    return ho.dense(x, w, inputs, activation="gelu")[0]


def _row(inputs: np.ndarray, results: jax.Array) -> list[str]:
    x, y = oracle.wide(inputs), oracle.wide(results)
    exact = oracle.value(x)
    error = np.where(np.isfinite(x) & np.isfinite(y), abs(y - exact), 0)
    ulp = oracle.ulp(exact, inputs.dtype)
    ulps = [(error / ulp)[np.isfinite(x) & (x > low) & (abs(x) > 1e-29)].max() for low in (0, -4)]
    lost = x[np.isfinite(x) & ~np.isfinite(y)]
    return [
        f"{error.max():.1e} at {x[error.argmax()]:.3g}",
        *(f"{each:.1f}" for each in ulps),
        f"{lost.size}, from {lost.min():.2g} to {lost.max():.2g}" if lost.size else "0",
        str(np.isnan(y[np.isfinite(x)]).sum()),
        ", ".join(f"{y[x == end][0]:g}" for end in (-np.inf, np.inf)),
    ]


@np.errstate(all="ignore")
def main() -> None:
    print(jax.devices()[0].device_kind, "jax", jax.__version__)
    print(
        "| Type | Function | Largest error | ulp, x > 0 | ulp, x > -4 "
        "| Finite inputs with no finite result | NaNs among them | At -inf, inf |"
    )
    print("|---" * 8 + "|")
    functions = {"dense": _through_dense, "jax.nn.gelu": jax.nn.gelu, "fast_gelu": ho.fast_gelu}
    for dtype in map(jnp.dtype, ("float16", "bfloat16")):
        inputs = np.arange(2**16, dtype=np.uint16).view(dtype)
        for name, function in functions.items():
            cells = [dtype.name, f"`{name}`", *_row(inputs, jax.jit(function)(inputs))]
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
