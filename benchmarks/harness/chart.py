"""The manual's chart: a dot for each headline case, at its speed-up over stock JAX."""

from pathlib import Path

import matplotlib.pyplot as plt


def draw(speedups: dict[str, list[float]], device: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 2.3), layout="constrained")
    for row, each in enumerate(speedups.values()):
        heights = [row + 0.14 * (i % 5 - 2) for i in range(len(each))]  # Keeps close dots apart.
        axes.scatter(sorted(each), heights, s=22, alpha=0.8, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.set_ylim(len(speedups) - 0.5, -0.5)
    axes.set_xlabel(f"Speed-up over stock JAX on an {device}; a dot is one shape")
    axes.tick_params(which="both", length=0)
    axes.grid(axis="x", alpha=0.25)
    axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
