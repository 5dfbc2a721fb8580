"""Which layers reach the fused kernels, as their programs for a GPU show."""

import functools

import jax
import numpy as np
import pytest
from dot.oracle import BF16, F16, F32
from lowering import lowered, needs_cuda_build, targets

import jax_halfops as ho
from moe import oracle

pytestmark = needs_cuda_build

FUSED = {f"jax_halfops_moe_{name}_v1" for name in ("activate", "activate_backward")}


def operands(dtype=BF16, h=16):
    return oracle.draw(np.random.default_rng(0), (5,), 16, h, 3, 2, dtype, oracle.signs)


def both_passes(**options):
    return functools.partial(oracle.both_passes, functools.partial(oracle.ours, **options))


@pytest.mark.parametrize(
    ("given", "options", "is_fused"),
    [
        ({}, {"activation": jax.nn.silu}, True),
        ({"dtype": F16}, {"activation": jax.nn.gelu}, True),
        ({}, {"activation": "gpt_oss"}, True),
        ({}, {"activation": jax.nn.relu}, False),
        ({"dtype": F32}, {}, False),
        ({"h": 12}, {}, False),
    ],
)
def test_which_layers_are_fused(given, options, is_fused):
    found = set(targets(lowered(both_passes(**options), *operands(**given))))
    assert found
    assert found & FUSED == (FUSED if is_fused else set())


def test_the_xla_form_has_none_of_our_calls():
    assert not targets(lowered(both_passes(implementation="xla"), *operands()))


@pytest.mark.parametrize(("precision", "may_round"), [(None, True), ("highest", False)])
def test_float32_tokens_follow_the_precision_at_the_call(precision, may_round):
    def layer(*x):
        with jax.default_matmul_precision(precision):
            return oracle.ours(*x)

    text = lowered(functools.partial(oracle.both_passes, layer), *operands(F32))
    assert ("jax_halfops_ragged_dot_v2" in targets(text)) == may_round


def test_an_export_with_any_number_of_tokens_is_fused_in_both_passes():
    given = operands()
    specs = {name: "t, ..." if name in ("x", "weights") else None for name in given[0]}
    types = jax.export.symbolic_args_specs(given, (specs, "t, ...", "t, ..."))
    options = {"platforms": ["cuda"], "disabled_checks": ho.export_checks()}
    exported = jax.export.export(jax.jit(both_passes()), **options)(*types)
    assert set(targets(exported.mlir_module())) >= FUSED
