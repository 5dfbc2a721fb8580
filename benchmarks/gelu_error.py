"""Plots the error of fast_gelu and jax.nn.gelu, and of their derivatives, on every half input."""

import argparse
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_halfops as ho
from tests import gelu_oracle as oracle

FUNCTIONS = {"jax.nn.gelu": jax.nn.gelu, "fast_gelu": ho.fast_gelu}
DTYPES = ("float16", "bfloat16")
FORMS = {"tanh": True, "erf": False}
QUANTITIES = {"value": oracle.value, "derivative": oracle.slope}
EDGES = np.linspace(-8, 8, 129)


def errors(gelu: Callable[..., jax.Array], dtype: str, form: str, quantity: str) -> np.ndarray:
    """In ulp, by the input's bits. It is inf where the result is wrongly not finite."""
    x = every_input(dtype)
    function = functools.partial(gelu, approximate=FORMS[form])
    result = jax.jit(jax.vmap(function if quantity == "value" else jax.grad(function)))(x)
    exact = QUANTITIES[quantity](x, FORMS[form])
    error = np.nan_to_num(abs(oracle.wide(result) - exact), nan=np.inf, posinf=np.inf)
    return np.where(error < 1e-30, 0, error) / oracle.ulp(exact, dtype)


def every_input(dtype: str) -> np.ndarray:
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype))
    return x[np.isfinite(oracle.wide(x))]


def measure() -> dict[str, list[float]]:
    """Prints each worst error, and returns the worst between each two of EDGES."""
    curves = {}
    for dtype in DTYPES:
        bins = np.digitize(oracle.wide(every_input(dtype)), EDGES)
        for name, gelu in FUNCTIONS.items():
            for form in FORMS:
                for quantity in QUANTITIES:
                    key = f"{name} {dtype} {form} {quantity}"
                    error = errors(gelu, dtype, form, quantity)
                    finite = np.isfinite(error)
                    print(f"{key}: {error[finite].max():.2f} ulp, {(~finite).sum()} not finite")
                    curves[key] = [float(error[bins == i].max()) for i in range(1, len(EDGES))]
    return curves


def plot(curves: Mapping[str, Sequence[float]], device: str, path: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(
        2, 2, figsize=(9, 5.5), sharex=True, sharey=True, layout="constrained"
    )
    for row, dtype in zip(axes, DTYPES, strict=True):
        for panel, quantity in zip(row, QUANTITIES, strict=True):
            for name, color in zip(FUNCTIONS, ("tab:orange", "tab:blue"), strict=True):
                for form, style in zip(FORMS, ("-", ":"), strict=True):
                    curve = np.maximum(curves[f"{name} {dtype} {form} {quantity}"], 0.1)
                    label = f"{name}, {form} form"
                    panel.stairs(curve, EDGES, baseline=None, color=color, ls=style, label=label)
            panel.axhline(1, color="gray", linewidth=0.5)
            panel.set(title=f"{dtype} {quantity}", yscale="log", xlabel="x", ylabel="worst ulp")
            panel.label_outer()
    axes[0, 0].legend()
    figure.suptitle(f"Error against float64 on {device}, drawn from 0.1 ulp")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gelu_error", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/gelu_error.png"))
    output = parser.parse_args().output
    plot(measure(), jax.devices()[0].device_kind, output)


if __name__ == "__main__":
    main()
