"""The ops on eight CPU devices: through XLA, and with --host-kernels as our custom calls."""

import functools
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import checkify
from jax.sharding import AxisType
from top_k import oracle as top_k_oracle

import jax_halfops as ho
from sharding import hlo
from sharding.cases import (
    AXES,
    CASES,
    ON_SHARDS,
    affine,
    assert_shards_match,
    check,
    dense_gelu,
    gelu,
    make_mesh,
    on_one_cpu,
    put,
    stock_dense_gelu,
    stock_gelu,
    stock_top_k,
    top_k,
    values,
    with_gradients,
)

pytestmark = pytest.mark.sanitizer(None)

MIXED = (AxisType.Explicit, AxisType.Auto)


def eight(mode):
    return make_mesh(jax.devices("cpu"), mode)


def scaled_dot(a, b, c, alpha, **options):
    return ho.batched_dot(a, b, c, alpha=alpha, beta=2, transpose_b=True, **options)


# Ours, the same in stock JAX, and the operands' shapes.
OPS = {
    "top_k": (
        functools.partial(ho.top_k, k=3, axis=1),
        lambda x: tuple(jax.lax.top_k(x, 3, axis=1)),
        [(8, 16, 8)],
    ),
    "fast_gelu": (gelu, stock_gelu, [(8, 8, 16), (16,), (8, 1, 16)]),
    "batched_dot": (
        functools.partial(ho.batched_dot, alpha=0.5, transpose_a=True),
        lambda a, b, c: 0.5 * a.mT @ b + c[None],
        [(8, 16, 8), (1, 16, 24), (8, 24)],
    ),
    "traced alpha": (
        scaled_dot,
        lambda a, b, c, alpha: alpha * a @ b.mT + 2 * c,
        [(8, 8, 16), (8, 8, 16), (8, 1, 8), ()],
    ),
    "dense": (dense_gelu, stock_dense_gelu, [(8, 8, 16), (16, 24), (24,)]),
}


# Ours and the same in stock JAX, as functions of a batch and weights that keep the batch's shape.
LAYERS = {
    "fast_gelu": (
        lambda x, w, **options: ho.fast_gelu(x, w[0], **options),
        lambda x, w: jax.nn.gelu(x + jax.lax.broadcast_to_rank(w[0], x.ndim)),
    ),
    "batched_dot": (ho.batched_dot, lambda x, w: affine(x, w, 0 * w[0])),
    "dense": (
        lambda x, w, **options: dense_gelu(x, w, w[0], **options),
        lambda x, w: stock_dense_gelu(x, w, w[0]),
    ),
    "top_k": (
        lambda x, w, **options: ho.top_k(affine(x, w, w[0]), 16, **options)[0],
        lambda x, w: jax.lax.top_k(affine(x, w, w[0]), 16)[0],
    ),
}


def gradients(layer):
    return jax.grad(lambda x, w: layer(x, w).sum(), (0, 1))


def random_spec(rng, shape):
    """Puts each mesh axis on some dimension, or on none."""
    choices = [None, *(i for i, size in enumerate(shape) if size > 1)]
    places = {axis: rng.choice(choices) for axis in rng.sample(AXES, 2)}
    return P(*(tuple(x for x in places if places[x] == i) or None for i in range(len(shape))))


class Checks:
    @pytest.mark.parametrize("mode", ["explicit", MIXED], ids=["explicit", "mixed"])
    @pytest.mark.parametrize("op", OPS)
    def test_operands_may_be_sharded_at_random(self, op, mode):
        ours, stock, shapes = OPS[op]
        rng = random.Random(f"{op} {mode} {self.implementation}")
        arrays = [values(shape, i) + (shape == ()) for i, shape in enumerate(shapes)]
        operands = put(eight(mode), arrays, [random_spec(rng, shape) for shape in shapes])
        both = jax.jit(with_gradients(functools.partial(ours, implementation=self.implementation)))
        assert_shards_match(both(*operands), on_one_cpu(with_gradients(stock), *arrays))

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
    def test_two_selections_over_a_sharded_axis_share_a_program(self, kind):
        x = np.random.default_rng(0).standard_normal((2, 8192), np.float32)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("model",), axis_types=(kind,))
        both = jax.jit(
            lambda x: [ho.top_k(x, k, implementation=self.implementation) for k in (1, 4)]
        )
        for k, result in zip((1, 4), both(*put(mesh, [x], [P(None, "model")])), strict=True):
            top_k_oracle.assert_same(result, top_k_oracle.expected(x, k))

    @pytest.mark.parametrize(
        ("mode", "n", "k", "largest"),
        [("explicit", 64, 5, True), ("explicit", 64, 19, False), ("auto", 65536, 5, False)],
    )
    def test_ties_and_lengths_cross_the_shards_of_a_row(self, mode, n, k, largest):
        x = np.stack(list(top_k_oracle.hard_rows(n, k, "float32").values()))
        lengths = np.resize([n, n // 8 + 1, n + 9, 3, -1, n // 2, n - 2], len(x)).astype(np.int32)
        x, lengths = np.stack([x, x]), np.stack([lengths, np.full_like(lengths, n)])
        options = {"k": k, "largest": largest}
        top_k = jax.jit(functools.partial(ho.top_k, **options, implementation=self.implementation))
        (sharded,) = put(eight(mode), [x], [P(None, None, AXES)])
        wanted = top_k_oracle.expected(x, lengths=lengths, **options)
        top_k_oracle.assert_same(top_k(sharded, lengths=lengths), wanted)

    @pytest.mark.parametrize("op", ["top_k", "dense"])
    def test_eager_calls_keep_the_batch_sharded(self, op):
        ours, stock, shapes = OPS[op]
        arrays = [values(shape, i) for i, shape in enumerate(shapes)]
        with jax.set_mesh(eight("explicit")):
            operands = [jax.device_put(arrays[0], P(AXES)), *arrays[1:]]
            results = ours(*operands, implementation=self.implementation)
        assert_shards_match(results, on_one_cpu(stock, *arrays))
        assert {x.sharding.spec[0] for x in jax.tree.leaves(results)} == {AXES}

    def test_second_derivatives_pass_through_scan_and_checkpoint(self):
        def curvature(layer, x, w, bias):
            def loss(w):
                step = jax.checkpoint(lambda x, _: (layer(x, w, bias), None))
                return jax.lax.scan(step, x, length=2)[0].sum()

            return jax.jvp(jax.grad(loss), (w,), (w,))

        arrays = [values(x, i).astype(np.float32) for i, x in enumerate([(8, 16), (16, 16), (16,)])]
        with jax.set_mesh(eight("explicit")):
            operands = map(jax.device_put, arrays, [P(*AXES), P(None, "model"), P("model")])
            layer = functools.partial(dense_gelu, implementation=self.implementation)
            actual = jax.jit(functools.partial(curvature, layer))(*operands)
        expected = on_one_cpu(functools.partial(curvature, stock_dense_gelu), *arrays)
        assert_shards_match(actual, expected)

    def layer(self, op, mesh, shape, spec):
        """Ours, stock JAX's, their operands, and those on the mesh."""
        arrays = [values(shape).astype(np.float32), values((16, 16), 1).astype(np.float32)]
        ours = functools.partial(LAYERS[op][0], implementation=self.implementation)
        return ours, LAYERS[op][1], arrays, put(mesh, arrays, [spec, P()])

    @pytest.mark.parametrize("op", LAYERS)
    def test_an_axis_of_one_device_stays_in_the_type_of_a_carry(self, op):
        def twice(layer, x, w):
            return jax.lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]

        mesh = jax.sharding.Mesh([jax.devices("cpu")], AXES, axis_types=(AxisType.Explicit,) * 2)
        ours, stock, arrays, operands = self.layer(op, mesh, (1, 8, 16), P("data"))
        with jax.set_mesh(mesh):
            actual = jax.jit(with_gradients(functools.partial(twice, ours)))(*operands)
        assert jax.typeof(actual[0]).sharding.spec == P("data", None, None)
        expected = on_one_cpu(with_gradients(functools.partial(twice, stock)), *arrays)
        assert_shards_match(actual, expected)

    @pytest.mark.parametrize("op", LAYERS)
    def test_an_empty_sharded_batch_has_zero_gradients(self, op):
        ours, _, _, operands = self.layer(op, eight("explicit"), (0, 16), P("data"))
        with jax.set_mesh(eight("explicit")):
            dx, dw = jax.jit(gradients(ours))(*operands)
        assert (dx.shape, dw.tolist()) == ((0, 16), [[0] * 16] * 16)

    @pytest.mark.parametrize("op", LAYERS)
    def test_checkify_passes_through_a_gradient(self, op):
        ours, stock, arrays, operands = self.layer(op, eight("explicit"), (8, 16), P("data"))
        with jax.set_mesh(eight("explicit")):
            error, actual = jax.jit(checkify.checkify(gradients(ours)))(*operands)
        assert error.get() is None
        assert_shards_match(actual, on_one_cpu(gradients(stock), *arrays))

    @pytest.mark.parametrize("op", LAYERS)
    def test_vmap_may_name_an_auto_axis_beside_an_explicit_one(self, op):
        ours, stock, arrays, operands = self.layer(op, eight(MIXED), (4, 8, 16), P("model", "data"))
        with jax.set_mesh(eight(MIXED)):
            mapped = jax.vmap(gradients(ours), (0, None), spmd_axis_name="model")
            actual = jax.jit(mapped)(*operands)
        assert_shards_match(actual, on_one_cpu(jax.vmap(gradients(stock), (0, None)), *arrays))

    def test_bfloat16_gradients_are_added_beside_an_auto_axis(self):
        x, w = np.ones((8, 16), jnp.bfloat16), np.ones((16, 16), jnp.bfloat16)
        layer = functools.partial(ho.batched_dot, implementation=self.implementation)
        with jax.set_mesh(eight(MIXED)):
            _, dw = jax.jit(gradients(layer))(*put(eight(MIXED), [x, w], [P("data"), P()]))
        assert dw.tolist() == [[8] * 16] * 16

    def test_a_shard_map_may_leave_an_axis_explicit(self):
        def block(dense, top_k, x, w, bias):
            return top_k(dense(x, w, bias))[0]

        options = {"implementation": self.implementation}
        parts = functools.partial(ho.dense, **options), functools.partial(top_k, **options)
        mesh, specs = eight("explicit"), (P("data"), P(), P())
        ours = jax.shard_map(
            functools.partial(block, *parts),
            mesh=mesh,
            in_specs=specs,
            out_specs=specs[0],
            axis_names={"data"},
        )
        arrays = [values(shape, i) for i, shape in enumerate([(4, 16), (16, 64), (64,)])]
        operands = put(mesh, arrays, [P("data"), P(None, "model"), P("model")])
        stock = with_gradients(functools.partial(block, affine, stock_top_k))
        assert_shards_match(jax.jit(with_gradients(ours))(*operands), on_one_cpu(stock, *arrays))

    @pytest.mark.parametrize("mode", ["explicit", "auto"])
    @pytest.mark.parametrize("rows", ["16", "8*b"])
    def test_a_sharded_program_can_be_exported(self, mode, rows):
        def ours(x):
            options = {"implementation": self.implementation}
            return top_k(x, **options), ho.batched_dot(x, np.eye(64, dtype=x.dtype), **options)

        mesh, x = eight(mode), values((16, 64))
        (sharded,) = put(mesh, [x], [P(AXES)])
        shape = jax.export.symbolic_shape(f"{rows}, 64")
        struct = jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharded.sharding)
        exported = jax.export.export(
            jax.jit(ours), platforms=["cpu"], disabled_checks=ho.export_checks()
        )(struct)
        with jax.set_mesh(mesh):
            loaded = jax.jit(jax.export.deserialize(exported.serialize()).call)
            compiled = loaded.lower(sharded).compile()
            best, product = compiled(sharded)
        top_k_oracle.assert_same(best, top_k_oracle.expected(x, 8))
        np.testing.assert_array_equal(product, x)
        if self.implementation == "native" and rows == "16":
            shapes = [
                call.operands[0].shape for call in hlo.calls(compiled) if "top_k" in call.name
            ]
            assert shapes == [(2, 64)]

    def test_parts_of_a_sum_meet_in_float32(self):
        # Each device's part is past float16's range, and the whole is 0.
        a, b = np.full((8, 64), 256, np.float16), np.full((64, 8), 256, np.float16)
        b[32:] *= -1
        operands = put(eight("explicit"), [a, b], [P(None, AXES), P(AXES)])
        d = ho.batched_dot(*operands, jnp.ones(8, jnp.float16), implementation=self.implementation)
        np.testing.assert_array_equal(d, np.ones((8, 8)))


class TestThroughXla(Checks):
    implementation = None

    @pytest.mark.parametrize("op", ["fast_gelu", "dense"])
    def test_each_device_sums_its_part_of_a_bias_gradient_in_float32(self, op):
        # A bfloat16 sum of ones would stop at 256.
        (x,) = put(eight("auto"), [np.full((8192, 8), 16, jnp.bfloat16)], [P(AXES)])
        weights = [np.eye(8, dtype=x.dtype)] * (op == "dense")
        gradient = jax.jit(jax.grad(lambda bias, x: getattr(ho, op)(x, *weights, bias).sum()))
        assert gradient(np.zeros(8, x.dtype), x).tolist() == [8192] * 8

    @pytest.mark.parametrize(
        ("mode", "rows"), [("explicit", None), ("explicit", "data"), ("auto", "data")]
    )
    def test_a_bias_gradient_can_be_mapped_and_differentiated(self, mode, rows):
        def second(layer, x, w, biases):
            first = jax.vmap(jax.grad(lambda b: (layer(x, w, b) ** 2).sum()))
            return jax.grad(lambda b: (first(b) ** 2).sum())(biases)

        shapes = [(8, 4), (4, 8), (4, 8)]
        arrays = [values(shape, i).astype(np.float32) for i, shape in enumerate(shapes)]
        with jax.set_mesh(eight(mode)):
            operands = map(jax.device_put, arrays, [P(rows), P(), P("model")])
            actual = jax.jit(functools.partial(second, ho.dense))(*operands)
        assert_shards_match(actual, on_one_cpu(functools.partial(second, affine), *arrays))

    @pytest.mark.parametrize("name", [name for name in CASES if "vmapped" not in name])
    def test_auto_axes_give_the_unsharded_results_and_gradients(self, name):
        check(name, "auto", jax.devices("cpu"), None)


@pytest.mark.usefixtures("host")
class TestOurCalls(Checks):
    implementation = "native"

    @pytest.mark.parametrize(("name", "mode"), [*ON_SHARDS, ("dense and gelu, n", "auto")])
    def test_results_and_gradients_equal_the_unsharded_ones(self, name, mode):
        check(name, mode, jax.devices(), "native")

    def test_with_auto_axes_the_default_selects_natively_in_each_devices_rows(self):
        operands = put(eight("auto"), [values((16, 5000)), np.arange(16)], [P(AXES), P()])
        top_k = jax.jit(lambda x, lengths: ho.top_k(x, 8, lengths=lengths))
        compiled = top_k.lower(*operands).compile()
        (call,) = hlo.calls(compiled)
        assert [x.shape for x in call.operands] == [(2, 5000), (2, 1)]
        assert not hlo.collectives(compiled)
        wanted = top_k_oracle.expected(operands[0], 8, lengths=operands[1])
        top_k_oracle.assert_same(compiled(*operands), wanted)


@pytest.mark.parametrize(
    ("op", "specs", "result"),
    [
        (gelu, [P("data"), P(None, "data"), P(None, "data")], P(None, "data")),
        (ho.batched_dot, [P(None, "data"), P(None, "data")], P(None, "data")),
        (ho.batched_dot, [P("data"), P(None, "data")], P("data", None)),
    ],
    ids=["more operands", "no sum", "the earlier operand"],
)
def test_a_mesh_axis_that_two_dimensions_want_goes_to(op, specs, result):
    operands = put(eight("explicit"), [values((8, 8))] * len(specs), specs)
    assert op(*operands).sharding.spec == result


def test_two_processes_share_a_mesh(host):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, "-m", "sharding.distributed_program", port]
    direct = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    start = functools.partial(
        subprocess.Popen,
        cwd=Path(__file__).parents[1],
        env=direct,
        stdout=subprocess.PIPE,
        text=True,
    )
    processes = [start([*command, number, host.vendor]) for number in "01"]
    try:
        for process in processes:
            assert "all equal" in process.communicate(timeout=300)[0]
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()
