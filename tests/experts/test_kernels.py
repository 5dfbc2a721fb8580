"""The kernels of dispatch and combine, on whole numbers, where one lost term shows."""

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32

from experts import oracle
from jax_halfops._experts import native

pytestmark = pytest.mark.native


def check(tokens, k, width, count, dtype=BF16, **options):
    rng = np.random.default_rng(0)
    oracle.check(oracle.operands(rng, [tokens], k, width, count, dtype, **options), count, "native")


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("width", [1, 8, 77, 1096])
def test_rows_of_any_width(width, dtype):
    check(5, 3, width, 4, dtype)


@pytest.mark.parametrize("k", [1, 4, 5, 9])
def test_any_number_of_choices(k):
    check(7, k, 8, 6)


@pytest.mark.parametrize("count", [1, 2, 255, 256, 1024, 1025])
def test_any_number_of_experts(count):
    check(150, 2, 8, count)


@pytest.mark.parametrize("dropped", [0, 1])
def test_no_choice_or_every_choice_is_dropped(dropped):
    check(40, 2, 8, 3, dropped=dropped)


def order(choices, experts, parts):
    shapes = [choices.shape, choices.shape, (len(choices), experts)]
    types = [jax.ShapeDtypeStruct(x, np.int32) for x in shapes]
    scratch = jax.ShapeDtypeStruct((len(choices), parts, experts + 1), np.uint32)
    return jax.ffi.ffi_call("jax_halfops_order_v1", [*types, scratch])(choices)[:3]


@pytest.mark.parametrize(("count", "parts"), [(1, 1), (2048, 1), (2049, 2), (5000, 19), (3, 64)])
@pytest.mark.parametrize("experts", [3, 300])
def test_the_order_is_stable_across_parts_and_apart_for_each_member(count, parts, experts):
    choices = np.random.default_rng(0).integers(-1, experts + 1, (2, count), np.int32)
    for given, *results in zip(choices, *order(choices, experts, parts), strict=True):
        sources, row_experts = oracle.route(given, experts)
        places = np.argsort(sources)
        places = np.where((given < 0) | (given >= experts), ~places, places)
        sizes = np.bincount(row_experts, minlength=experts + 1)[:-1]
        jax.tree.map(np.testing.assert_array_equal, results, [places, row_experts, sizes])


@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (43, 3), (1100, 8)])
def test_the_order_for_moe_labels_each_row_with_its_token(tokens, k):
    choices = np.random.default_rng(0).integers(-1, 8, (1, tokens * k), np.int32)
    _, labels, *_ = native.sort(choices, 7, choices_per_token=k)
    np.testing.assert_array_equal(labels[0], oracle.route(choices, 7)[0] // k)


def move(places, *arrays, shape, to):
    call = jax.ffi.ffi_call("jax_halfops_move_v1", jax.ShapeDtypeStruct(shape, F32))
    return jax.block_until_ready(call(places, *arrays, move=np.int32(to)))


def test_a_place_past_the_rows_touches_nothing():
    places, ones = np.int32([[[0], [4], [~4], [2**31 - 1]]]), np.ones((1, 4, 8), F32)
    expected = [1, 0, 0, 0]
    np.testing.assert_array_equal(move(places, ones, shape=ones.shape, to=0)[0, :, 0], expected)
    np.testing.assert_array_equal(move(places, ones, shape=ones.shape, to=1)[0, 0], ones[0, 0])
    dots = move(places, ones, ones, shape=places.shape, to=2)
    np.testing.assert_array_equal(dots.ravel() / 8, expected)


def test_the_handlers_refuse_what_would_leave_their_buffers():
    places, rows = np.zeros((1, 4, 2), np.int32), np.ones((1, 7, 8), F32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="combine: the shapes do not agree"):
        move(places, rows, shape=(1, 4, 8), to=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"dispatch: takes up to .* 1024 experts"):
        jax.block_until_ready(order(places[0], 1025, 1))
