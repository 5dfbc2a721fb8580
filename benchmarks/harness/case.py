"""What a benchmark case is, and the bars that the headline cases must reach."""

import csv
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

with (Path(__file__).parents[1] / "bars.csv").open(newline="", encoding="utf-8") as _file:
    BARS_US = {row["case"]: float(row["bar_us"]) for row in csv.DictReader(_file)}

# From about this many operations a byte, an H100 spends longer on arithmetic than on memory.
_COMPUTE_BOUND_FLOP_PER_BYTE = 200


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # One set of inputs from a random key.
    inputs: Callable[[jax.Array], Sequence[jax.Array]]
    # Our call: `(*inputs, implementation=)`.
    ours: Callable[..., Any]
    # `(our results, *inputs)`; raises AssertionError if they are wrong.
    check: Callable[..., None]
    # The least memory traffic, which the copy rate turns into the floor.
    traffic_bytes: int
    # JAX functions of the inputs. "jax" is the call that we replace.
    peers: Mapping[str, Callable[..., Any]]
    # Takes the `torch` module and the inputs as tensors.
    torch: Callable[..., Any] | None = None
    bar_us: float | None = None
    # For a variation on another case: what varies, and that case's name.
    varies: tuple[str, str] | None = None
    # Whether `ours` is plain JAX, to be compiled after `ho.accelerate()`.
    is_accelerated: bool = False
    # The floating-point operations of the case's matrix products.
    flop: int = 0
    # Whether only the first input rotates. One token's experts fit the L2 cache, however large the
    # layer is, but those of several do not.
    rotates_tokens: bool = False

    @property
    def is_compute_bound(self) -> bool:
        return self.flop > _COMPUTE_BOUND_FLOP_PER_BYTE * self.traffic_bytes
