"""The memory that XLA plans for training a layer on an H100, which needs no device."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from sharding import hlo
from sharding.cases import four_h100s, needs_cuda_compiler

from benchmarks.cases import moe as cases

pytestmark = needs_cuda_compiler

# Of scratch and results, in the order of the benchmark's rows: 1.1 times what SonicMoE takes.
MOST_MEGABYTES = 1920, 970, 2220, 1400, 4820, 4430
ROWS = [row for row in cases.rows() if row.work == "moe train"]


def for_an_h100(function, types, **options):
    one = jax.NamedSharding(jax.sharding.Mesh(four_h100s()[:1], ("x",)), jax.P())
    placed = jax.tree.map(lambda x: x.update(sharding=one), types)
    return jax.jit(function, **options).lower(*placed).compile()


def types_of(row):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in row.shapes]


def compiled(row, **options):
    return for_an_h100(cases.program(row, **options), types_of(row))


@pytest.mark.parametrize(("row", "most"), list(zip(ROWS, MOST_MEGABYTES, strict=True)))
def test_training_into_donated_results_stays_within_its_memory(row, most):
    """From JAX 0.12.2, XLA uses a result's buffer as scratch only if that buffer was donated."""
    train, types = cases.program(row), types_of(row)
    planned = for_an_h100(
        lambda _, *operands: train(*operands),
        [jax.eval_shape(train, *types), *types],
        donate_argnums=0,
        keep_unused=True,
    ).memory_analysis()
    assert planned.temp_size_in_bytes + planned.output_size_in_bytes <= most * 1e6


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="earlier JAX needs no such option")
def test_the_manuals_option_keeps_undonated_results_within_that_memory():
    row, most = ROWS[2], MOST_MEGABYTES[2]  # Without the option, it is the farthest over.
    option = {"xla_gpu_experimental_temp_buffer_mode": "TEMPS_MAY_SHARE_OUTPUTS"}
    program = for_an_h100(cases.program(row), types_of(row), compiler_options=option)
    planned = program.memory_analysis()
    assert planned.temp_size_in_bytes + planned.output_size_in_bytes <= most * 1e6


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_with_no_donation_scratch_holds_what_the_second_product_needs(row):
    """That is the pre-activation, the activation and the experts' outputs. The allowance is for the
    tokens' gradient, the router's arrays, and the parts of the gradient of its weights."""
    needed = 2 * row.tokens * row.k * (3 * row.h + row.d)
    allowance = row.tokens * (2 * row.d + 16 * row.experts + 4 * row.k * row.h // 128)
    assert compiled(row).memory_analysis().temp_size_in_bytes <= needed + allowance


def test_any_activation_trains_with_six_products():
    """Keeping so little must not cost a second product with `w_out`."""
    calls = hlo.calls(compiled(ROWS[0], activation=jax.nn.relu))
    assert sum("ragged_dot" in x.name or "moe_product" in x.name for x in calls) == 6


ONE_TOKEN = next(row for row in cases.rows() if row.is_decoding)


@pytest.mark.parametrize(
    "case", [*cases.variants(ROWS[0]), *cases.variants(ONE_TOKEN)], ids=lambda case: case.name
)
def test_no_arrangement_copies_the_matrices(case):
    """Only our calls make an array that is as large, a gradient."""
    types = jax.eval_shape(case.inputs, jax.random.key(0))
    text = for_an_h100(case.ours, types).as_text()
    makers = {
        opcode
        for sizes, opcode in re.findall(r" = \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
        if math.prod(map(int, sizes.split(","))) >= types[3].size
    }
    assert "parameter" in makers
    assert makers <= {"parameter", "get-tuple-element", "bitcast"}
