"""With accelerate on, random programs compile wherever JAX's own do, and give the same results."""

import random

import jax
import numpy as np
import pytest

import jax_halfops as ho
from jax_halfops._top_k import stock
from package import programs

PROGRAMS = 24  # For each seed. They share the switch's changes, which clear JAX's caches.


def or_none(function, *arguments):
    """JAX refuses many of the drawn programs, with errors of every kind."""
    try:
        return function(*arguments)
    except Exception:
        return None


def assert_same(ours, theirs, exact, program):
    for x, y, z in zip(ours, theirs, exact, strict=True):
        assert (x.shape, x.dtype, x.weak_type) == (y.shape, y.dtype, y.weak_type)
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
        if program.name.startswith("ragged"):  # A sum of zeros may have either sign.
            np.testing.assert_array_equal(np.asarray(x, np.float32), np.asarray(z, np.float32))
        else:
            np.testing.assert_array_equal(*(np.ravel(each).view(np.uint8) for each in (x, z)))


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch, caplog):
    for rule in ("_sort_is_faster", "_selection_is_faster"):
        monkeypatch.setattr(stock, rule, lambda *_: True)
    monkeypatch.setattr("jax_halfops._ragged.stock._is_faster", lambda *_, **__: True)
    caplog.set_level("INFO", "jax_halfops")
    yield
    ho.accelerate(False)


@pytest.mark.native
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_give_what_stock_jax_does(seed, caplog):
    rng = random.Random(seed)
    check([programs.draw(rng) for _ in range(PROGRAMS)], caplog)


@pytest.mark.mma
@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("placements", [["none"], programs.AUTO], ids=["one device", "auto"])
@pytest.mark.parametrize("seed", range(2))
def test_random_products_give_what_stock_jax_does(seed, placements, caplog):
    rng = random.Random(seed)
    check(
        [programs.draw(rng, [programs.draw_product], placements) for _ in range(PROGRAMS)], caplog
    )


def check(drawn, caplog):
    lowered = [(x, or_none(x.lower, x.function), or_none(x.lower, x.exact)) for x in drawn]
    ho.accelerate()
    compared = 0
    for program, theirs, exact in lowered:
        print(program.name)
        if theirs is None:
            continue
        caplog.clear()
        ours = program.lower(program.function)
        is_taken = ": taken" in caplog.text
        # On the host layer, a product that is left loses the CPU's own rule for its dense dot.
        is_relowered = program.name.startswith("ragged") and jax.default_backend() == "cpu"
        if not (is_taken or is_relowered):
            assert ours.as_text() == theirs.as_text()
        elif reference := or_none(theirs.compile):
            twin = reference if exact.as_text() == theirs.as_text() else exact.compile()
            calls = ours.compile(), reference, twin
            assert_same(
                *(jax.block_until_ready(call(*program.operands)) for call in calls), program
            )
            compared += is_taken
    assert compared >= PROGRAMS // 4
