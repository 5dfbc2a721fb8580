"""The switch says what it did with each call, and warns once of a large expansion."""

import functools
import logging

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from lowering import lowered, needs_cuda_build

import jax_halfops as ho
from jax_halfops._core import verdict

pytestmark = needs_cuda_build
WITH_ALGORITHM = functools.partial(lax.ragged_dot, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)


@pytest.fixture(autouse=True)
def _accelerated(monkeypatch):
    monkeypatch.setattr(verdict, "_has_warned", False)
    ho.accelerate()
    yield
    ho.accelerate(False)


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def product(m, k=2048, n=768, groups=128, dtype="bfloat16"):
    return array(m, k), array(groups, k, n, dtype=dtype), array(groups, dtype="int32")


@pytest.mark.parametrize(
    ("call", "operands", "message"),
    [
        (
            lax.ragged_dot,
            product(8),
            "ragged_dot_general(bfloat16[8,2048], bfloat16[128,2048,768], int32[128]): taken, "
            "because our kernel is faster",
        ),
        (lax.ragged_dot, product(8, 8, 8, 1), "left to JAX, because ours may be no faster"),
        (lax.ragged_dot, product(8, dtype="int16"), "because we have no kernel from these dtypes"),
        (WITH_ALGORITHM, product(8), "because it has a group_offset or a dot algorithm"),
        (lambda x: lax.top_k(x, 8), [array(64, 128)], "top_k(bfloat16[64,128]): taken"),
        (jnp.sort, [array(64, 128)], "sort(bfloat16[64,128]): left to JAX, because ours may be no"),
        (lambda x: lax.sort((x, x), num_keys=2), [array(64, 128)], "because it has several keys"),
        (
            lambda x: lax.approx_max_k(x, 8, aggregate_to_topk=False),
            [array(64, 128)],
            "because it has aggregate_to_topk=False",
        ),
    ],
)
def test_each_call_gets_one_line_with_its_shapes_and_the_reason(call, operands, message, caplog):
    with caplog.at_level(logging.INFO, "jax_halfops"):
        lowered(call, *operands)
    ((name, level, text),) = caplog.record_tuples
    assert (name, level) == ("jax_halfops", logging.INFO)
    assert message in text


def test_only_the_first_product_that_is_left_and_expands_to_over_1_gb_warns(caplog):
    lowered(lax.ragged_dot, *product(65536))
    lowered(WITH_ALGORITHM, *product(1024))
    assert not caplog.records
    for m in (4096, 65536):
        lowered(WITH_ALGORITHM, *product(m))
    ((name, level, text),) = caplog.record_tuples
    assert (name, level) == ("jax_halfops", logging.WARNING)
    for part in ("bfloat16[4096,2048]", "dot algorithm", "2.1 GB", "call jax_halfops.ragged_dot"):
        assert part in text


def test_nothing_is_logged_while_the_switch_is_off(caplog):
    ho.accelerate(False)
    with caplog.at_level(logging.INFO, "jax_halfops"):
        lowered(WITH_ALGORITHM, *product(65536))
    assert not caplog.records
