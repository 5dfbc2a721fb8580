"""accelerate reaches lax.sort, the approximate selections and top_k of other dtypes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from lowering import lowered, needs_kernels, targets
from top_k import oracle

import jax_halfops as ho
from jax_halfops._core import extension
from jax_halfops._top_k import batches, stock

X = np.random.default_rng(0).standard_normal((4, 300)).astype(np.float32)
LARGE = jax.ShapeDtypeStruct((16384, 1024), jnp.bfloat16)


@pytest.fixture(autouse=True)
def _accelerated():
    ho.accelerate()
    yield
    ho.accelerate(False)


@pytest.fixture
def _any_size(monkeypatch):
    for rule in ("_sort_is_faster", "_selection_is_faster"):
        monkeypatch.setattr(stock, rule, lambda *_, **__: True)


def assert_like_stock(call, *operands):
    assert targets(lowered(call, *operands))
    ours = jax.jit(call)(*operands)
    ho.accelerate(False)
    theirs = jax.jit(call)(*operands)
    for x, y in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(*(np.asarray(each).ravel().view(np.uint8) for each in (x, y)))


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize(
    ("row", "order"),
    [
        ([0, -0.0, np.nan, -np.nan, 1, -np.inf, 1], [5, 0, 1, 4, 6, 2, 3]),
        ([np.inf, 1, np.inf], [1, 0, 2]),
    ],
)
def test_zeros_are_equal_and_nans_are_last(row, order, dtype):
    x = np.array(row).astype(jnp.dtype(dtype))
    assert targets(lowered(jnp.argsort, x))
    oracle.assert_same((jnp.sort(x), jnp.argsort(x)), (x[order], np.int32(order)))


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", [*oracle.DTYPES, *oracle.INTEGERS])
@pytest.mark.parametrize(("n", "axis"), [(37, 0), (1030, 1), (17001, 1)])
def test_hard_rows_and_their_payloads_sort_as_in_stock_jax(dtype, n, axis):
    keys = np.moveaxis(np.stack(list(oracle.hard_rows(n, n // 3, dtype).values())), 1, axis)
    if dtype == "bfloat16" and jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2):
        # That sort rewrites the bits of a NaN, so it gets the NaNs that it would write.
        keys = keys.astype(np.float32).astype(keys.dtype)
    payload = np.random.default_rng(0).standard_normal(keys.shape, np.float32)

    def call(keys, payload):
        counts = [lax.broadcasted_iota(jnp.int32, keys.shape, i) for i in (0, 1)]
        payloads = payload.astype(jnp.bfloat16), payload > 0, lax.complex(payload, -payload)
        return lax.sort((keys, *payloads, *counts), axis)

    assert_like_stock(call, keys, payload)


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool"])
def test_every_narrow_key_sorts_as_in_stock_jax(dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (2, 2000), np.uint8)
    assert_like_stock(jnp.argsort, x.view(jnp.dtype(dtype)))


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: jnp.sort(x, descending=True),
        lambda x: jnp.argsort(x.round(), axis=0, descending=True),
        lambda x: jnp.median(x, 1),
        lambda x: jnp.quantile(x, jnp.array([0.1, 0.7]), 1, method="lower"),
        jax.vmap(jnp.argsort, 1),
        jax.grad(lambda x: (jnp.sort(x.round(1) + (x - lax.stop_gradient(x))) * X).sum()),
        lambda x: lax.map(jnp.sort, x),
    ],
    ids=["sort", "argsort", "median", "quantile", "vmap", "grad", "loop"],
)
def test_jaxs_own_library_gets_the_same_bits(call):
    assert_like_stock(call, X)


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("n", [4097, 8200, 16385])  # With one, two and three merges.
def test_a_sort_in_place_leaves_its_operand_alone(dtype, n, monkeypatch):
    monkeypatch.setattr(stock.native, "_SORTED_WHOLE", 0)  # The scratch of a large array.
    x = np.random.default_rng(0).standard_normal((3, n)).astype(jnp.dtype(dtype))
    assert "output_operand_alias" in lowered(jnp.argsort, x)
    assert_like_stock(lambda x: (jnp.argsort(x), jnp.sort(x), x), x)


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("kind", ["whole", "explicit", "manual"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: [jnp.sort(x)],
        lambda x: [jnp.argsort(x.astype(jnp.int8))],
        lambda x: lax.sort((x, -x, x.astype(jnp.int32))),
        lambda x: lax.top_k(x + jnp.arange(40.0)[None, None] / 64, 30),
    ],
    ids=["sort", "argsort", "payloads", "top_k"],
)
def test_rows_that_go_in_batches_get_the_same_bits(call, kind, monkeypatch):
    # 23 rows to a device, a prime number, so the last batch overlaps the one before it.
    devices = 1 if kind == "whole" else min(2, jax.device_count())
    x = np.random.default_rng(0).integers(-9, 9, (devices, 23, 40)).astype(np.float32)
    monkeypatch.setattr(batches, "_FACTOR", 1)
    monkeypatch.setattr(batches, "_ALLOWANCE", 4000)
    monkeypatch.setattr(stock.native, "peak_bytes", lambda rows, *_: 800 * rows)
    if kind != "whole":
        mesh = jax.make_mesh((devices,), ("x",))
        x = jax.device_put(x, NamedSharding(mesh, P("x")))
        call = jax.shard_map(call, mesh=mesh, out_specs=P("x")) if kind == "manual" else call
    assert "stablehlo.while" in lowered(call, x)
    assert_like_stock(call, x)


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("call", [lax.approx_max_k, lax.approx_min_k])
def test_approximate_selections_are_exact(call, dtype):
    x = np.stack(list(oracle.hard_rows(1100, 8, dtype).values())).T
    select = functools.partial(call, k=8, reduction_dimension=0)
    assert targets(lowered(select, x))
    oracle.assert_same(select(x), oracle.expected(x, 8, axis=0, largest=call is lax.approx_max_k))
    assert_like_stock(jax.grad(lambda x: call(x, 8)[0].sum()), X)


@pytest.mark.native
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "float8_e4m3fn"])
def test_top_k_takes_other_dtypes(dtype):
    x = (abs(X) * 20).astype(jnp.dtype(dtype))
    assert targets(lowered(lambda x: lax.top_k(x, 9), x))
    oracle.assert_same(lax.top_k(x, 9), oracle.expected(x, 9))


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_top_k_orders_every_float8_as_stock_jax_does(dtype):
    x = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))
    ours = lax.top_k(x, 256)
    ho.accelerate(False)
    oracle.assert_same(ours, jax.device_get(lax.top_k(x, 256)))


@needs_kernels
@pytest.mark.parametrize(
    "call",
    [
        lambda x: lax.sort((x, -x), num_keys=2),
        lambda x: jnp.argsort(x.astype(jnp.complex64)),
        lambda x: lax.sort((x, x.astype(jnp.int4))),
        lambda x: jnp.argsort(x.astype(jnp.float8_e5m2fnuz)),
        lambda x: jnp.argsort(x[:1, :8]),
        lambda x: jnp.argsort(x[:, :0]),
        lambda x: lax.approx_max_k(x, 8, aggregate_to_topk=False),
        lambda x: ho.top_k(x, 8, implementation="xla"),
        lambda x: ho.filter_logits(x, top_p=0.9, implementation="xla"),
    ],
    ids=["2 keys", "complex", "int4", "fp8", "tiny", "empty", "unaggregated", "top_k", "filter"],
)
def test_other_calls_get_the_stock_program(call):
    ours = lowered(call, LARGE)
    ho.accelerate(False)
    assert ours == lowered(call, LARGE)
    assert not targets(ours)


@needs_kernels
@pytest.mark.parametrize(
    ("call", "dtype", "ours", "theirs"),
    [
        (jnp.sort, "float32", (2**17, 3), (2**17, 2)),
        (jnp.sort, "float32", (128, 1024), (127, 1024)),
        (jnp.sort, "float32", (16, 2**16), (17, 2**16)),
        (jnp.sort, "float32", (2, 2**20), (1, 2**20)),
        (jnp.sort, "float32", (2, 2**23), (2, 2**25)),  # One row would need too much memory.
        (jnp.argsort, "int32", (512, 4096), (512, 4097)),
        (jnp.argsort, "uint8", (512, 1024), (512, 1025)),
        (jnp.sort, "float16", (512, 1024), (512, 1025)),
        (jnp.argsort, "float16", (512, 2**16), (1, 2**20)),
        (lambda x: lax.top_k(x, 2), "float16", (512, 3), (512, 2)),
        (lambda x: lax.top_k(x, 1000), "int32", (8, 16000), (8, 15999)),
        (lambda x: lax.approx_max_k(x, 8), "float16", (16, 65), (16, 64)),
        (lambda x: lax.approx_max_k(x, len(x)), "float16", (2, 4096), (1, 4096)),
    ],
)
def test_the_shape_decides_whose_call_it_is(call, dtype, ours, theirs):
    assert targets(lowered(call, jax.ShapeDtypeStruct(ours, dtype)))
    assert not targets(lowered(call, jax.ShapeDtypeStruct(theirs, dtype)))


@needs_kernels
def test_a_sort_exports_for_several_platforms():
    platforms = sorted({"cpu", extension.PLATFORM})
    export = functools.partial(jax.export.export, disabled_checks=ho.export_checks())
    x = np.random.default_rng(0).standard_normal((1024, 512), np.float32)
    exported = export(jax.jit(jnp.argsort), platforms=platforms)(x)
    assert targets(exported.mlir_module())
    np.testing.assert_array_equal(exported.call(x), np.argsort(x, stable=True))


@needs_kernels
@pytest.mark.parametrize(
    ("dtype", "k", "is_taken"), [("float32", 2**19, False), ("float32", 8, True), ("int8", 8, True)]
)
def test_both_switches_take_the_same_top_k(dtype, k, is_taken):
    x = jax.ShapeDtypeStruct((2**20,), dtype)
    by_accelerate = lowered(lambda x: lax.top_k(x, k), x)
    ho.accelerate(False)
    ho.accelerate_top_k()
    text = lowered(lambda x: lax.top_k(x, k), x)
    ho.accelerate_top_k(False)
    assert text == by_accelerate
    assert bool(targets(text)) == is_taken


@needs_kernels
def test_accelerate_top_k_takes_none_of_them():
    ho.accelerate(False)
    ho.accelerate_top_k()
    text = lowered(lambda x: (jnp.argsort(x), lax.approx_max_k(x, 8)), LARGE)
    ho.accelerate_top_k(False)
    assert not targets(text)


@pytest.mark.usefixtures("host", "_any_size")
@pytest.mark.parametrize("kind", ["manual", "explicit", "auto"])
@pytest.mark.parametrize(
    "call", [lambda x: (jnp.sort(x), jnp.argsort(x)), lambda x: tuple(lax.approx_min_k(x, 300))]
)
def test_a_sharded_batch_stays_on_its_devices(kind, call):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    call = jax.shard_map(call, mesh=mesh, out_specs=P("x")) if kind == "manual" else call
    with jax.set_mesh(mesh):
        compiled = jax.jit(call).lower(x).compile()
    is_left = kind == "auto" and " sort[" in str(jax.make_jaxpr(call)(X))
    assert ("jax_halfops_top_k" in compiled.as_text()) != is_left
    assert is_left or "all-" not in compiled.as_text()
    oracle.assert_same(compiled(x), oracle.expected(X, 300, largest=False))
