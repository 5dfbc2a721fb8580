"""Draws programs of JAX's own sorts, selections and ragged products, with contexts and meshes."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, NamedSharding

FLOATS = ["bfloat16", "float16", "float32"]
KEYS = [*FLOATS, *FLOATS, "bool", "int8", "uint16", "int32", "uint32", "float8_e4m3fn"]
RARE_KEYS = ["float8_e4m3fnuz", "float8_e5m2", "float64"]
PAYLOADS = ["bool", "uint8", "bfloat16", "int32", "complex64", "float64", "int64"]

SETTINGS = {
    "allow_f16_reductions": [False],
    "auto_pcast": [False, True],
    "default_matmul_precision": ["highest", "bfloat16", "BF16_BF16_F32"],
    "enable_x64": [False, True],
    "numpy_dtype_promotion": ["standard", "strict"],
    "numpy_rank_promotion": ["allow", "raise"],
    "remove_size_one_mesh_axis_from_type": [True],
    "threefry_partitionable": [False],
}
AUTO = ["auto", "auto set_mesh", "auto in shard_map", "auto in unchecked"]
PLACEMENTS = ["none", "explicit", "set_mesh", "shard_map", "unchecked", "reduced", "host", *AUTO]


class Program(NamedTuple):
    name: str
    function: Callable
    exact: Callable  # The same, with stable sorts for selections that JAX need not get exactly.
    operands: list
    while_tracing: Callable
    while_lowering: Callable

    def lower(self, function):
        with self.while_tracing():
            traced = jax.jit(lambda *x: function(*x)).trace(*self.operands)
        with self.while_lowering():
            return traced.lower()


def numbers(rng, shape, dtype, specials=()):
    """Whole numbers, with many ties."""
    x = np.random.default_rng(rng.getrandbits(32)).choice([*range(-3, 4), *specials], shape)
    return (x if "float" in dtype else x.astype(np.int64)).astype(jnp.dtype(dtype))


def by_sorting(x, k, axis, largest):
    """The exact selection, for numbers that hold no NaN and no -0."""
    positions = lax.broadcasted_iota(jnp.int32, x.shape, axis) + jnp.zeros_like(x, jnp.int32)
    keys = lax.stop_gradient(x).astype(jnp.float32 if x.dtype != jnp.uint32 else x.dtype)
    keys = keys if not largest else ~keys if x.dtype == jnp.uint32 else -keys
    pair = lax.sort((keys, x, positions), axis)[1:]
    return [lax.slice_in_dim(y, 0, k, axis=axis) for y in pair]


def draw_ordering(rng):
    """A name, the call, its exact twin, its operands, their axes to shard, and if it needs x64."""
    kind = rng.choice(["sort", "argsort", "payloads", "top_k", "top_k", "approximate"])
    dtype = rng.choice(FLOATS if kind == "approximate" else KEYS + RARE_KEYS)
    axis, n = rng.randrange(2), rng.choice([3, 37, 300, 4100])
    shape, k = (n, 4) if axis == 0 else (4, n), rng.choice([1, 2, min(n, 20), n])
    specials = [np.inf, -np.inf] * (dtype in FLOATS)
    payloads, largest = rng.sample(PAYLOADS, 2), rng.random() < 0.5
    exact = None
    if kind == "approximate":
        select = lax.approx_max_k if largest else lax.approx_min_k
        call = functools.partial(select, k=k, reduction_dimension=axis)
        exact = functools.partial(by_sorting, k=k, axis=axis, largest=largest)
    elif kind == "top_k":
        call = functools.partial(lax.top_k, k=k, axis=axis)
        if jax.default_backend() == "gpu":  # There JAX may break ties in any way.
            exact = functools.partial(by_sorting, k=k, axis=axis, largest=True)
    else:
        call = {
            "sort": lambda x: [jnp.sort(x, axis, descending=largest)],
            "argsort": lambda x: [jnp.argsort(x, axis, descending=largest)],
            "payloads": lambda x, y: lax.sort((x, *(y.astype(z) for z in payloads)), axis),
        }[kind]
    if exact is None and "float" in dtype:
        # Before JAX 0.11.2, a CPU's sort rewrites the sign of a bfloat16 NaN.
        specials += [np.nan, -0.0, *[-np.nan] * (dtype != "bfloat16")]
    operands = [numbers(rng, shape, dtype, specials)]
    operands += [abs(numbers(rng, shape, "int32"))] * (kind == "payloads")
    name = f"{kind} {dtype}{shape} {axis=} {k=} {largest=} {payloads=}"
    needs_x64 = "64" in dtype or (kind == "payloads" and {"float64", "int64"} & {*payloads})
    return name, call, exact or call, operands, [1 - axis] * len(operands), bool(needs_x64)


# How a program may store matrices that it uses as [g, k, n], and how it restores them.
STORAGES = {
    "plain": (lambda w: w, lambda w: w),
    "transposed": (lambda w: w.mT, lambda w: w.mT),
    "halves": (
        lambda w: w.mT.reshape(len(w), 2, -1, w.shape[1]),
        lambda w: w.transpose(0, 3, 1, 2).reshape(len(w), w.shape[3], -1),
    ),
    "groups second": (lambda w: w.swapaxes(0, 1), lambda w: w.swapaxes(0, 1)),
}


def draw_product(rng):
    dtype, result = rng.choice([*FLOATS, "bfloat16"]), rng.choice([None, "float32"])
    weights = rng.choice([dtype, dtype, dtype, "float32", "int8", "float8_e4m3fn"])
    sides = [16, 32] if "8" in weights else [4, 8, 12, 16]
    m, k, n = rng.choice([4, 6, 36]), rng.choice(sides), rng.choice(sides)
    sizes = np.array([rng.randrange(m // 3 + 1) for _ in range(3)], rng.choice(["int8", "int32"]))
    storage, members = rng.choice(list(STORAGES)), rng.choice([0, 0, 0, 2])
    store, restore = STORAGES[storage]

    def call(lhs, rhs):
        mesh, options, rhs = jax.typeof(rhs).sharding.mesh, {}, restore(rhs)
        if mesh.explicit_axes:
            options["out_sharding"] = NamedSharding(mesh, P(None, "a"))
        dot = functools.partial(lax.ragged_dot, preferred_element_type=result, **options)
        if not members:
            return [dot(lhs, rhs, sizes)]
        pairs = (lhs, lhs[::-1]), (rhs, rhs[::-1]), (sizes, sizes[::-1])
        return [jax.vmap(dot)(*map(jnp.stack, pairs))]

    operands = [numbers(rng, (m, k), dtype), store(numbers(rng, (3, k, n), weights))]
    name = f"ragged {dtype} by {weights} {m}x{k}x{n} {sizes} {result} {storage} {members=}"
    return name, call, call, operands, [rng.choice([None, 0, 0, 1]), rng.choice([None, 2])], False


def with_gradient(call):
    """Of the first operand, and of matrices of floats."""

    def both_passes(x, *rest):
        moving = [w for w in rest if w.ndim > 2 and w.dtype.name in FLOATS]
        y, pullback = jax.vjp(lambda *x: call(*x, *rest[len(moving) :])[0], x, *moving)
        cotangent = jnp.where(jnp.isfinite(y), y, 0)
        return [y, *pullback(cotangent.astype(y.dtype))]

    return both_passes


def on_a_new_axis(mapper):
    return lambda call: lambda *x: [y[0] for y in mapper(call)(*(y[None] for y in x))]


TRANSFORMS = {
    "plain": lambda call: call,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": on_a_new_axis(jax.vmap),
    "scan": on_a_new_axis(lambda call: lambda *x: lax.map(lambda y: call(*y), x)),
    "gradient": with_gradient,
}


def draw_settings(rng):
    names = [x for x in rng.sample(sorted(SETTINGS), rng.randrange(3)) if hasattr(jax, x)]
    return {name: rng.choice(SETTINGS[name]) for name in names}


@contextlib.contextmanager
def applied(settings, mesh=None):
    with contextlib.ExitStack() as stack:
        if mesh:
            stack.enter_context(jax.set_mesh(mesh))
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        yield


def draw(rng, kinds=(draw_ordering, draw_ordering, draw_product), placements=PLACEMENTS):
    name, call, exact, operands, axes, needs_x64 = rng.choice(kinds)(rng)
    dtype, placement = operands[0].dtype, rng.choice(placements)
    transform = rng.choice([x for x in TRANSFORMS if x != "gradient" or dtype.name in FLOATS])
    inner, outer, lowering = (draw_settings(rng) for _ in range(3))
    inner |= {"enable_x64": True} if needs_x64 else {}
    metadata = {"label": "drawn"} if rng.random() < 0.2 else {}
    shape = rng.choice([(1, 1), (2, 1), (2, 2)]) if jax.device_count() >= 4 else (1, 1)
    kind = AxisType.Auto if placement in AUTO else AxisType.Explicit
    mesh = jax.make_mesh(shape, ("a", "b"), (kind, kind))
    is_sharded = rng.random() < 0.8
    specs = [P() if i is None or not is_sharded else P(*[None] * i, "a") for i in axes]
    if dtype == np.float64:  # The program widens it, under its own context.
        operands[0] = operands[0].astype(np.float32)

    def whole(call):
        def body(x, *rest):
            with applied(inner), set_xla_metadata(**metadata):
                if placement == "reduced":
                    x = lax.pcast(x, "b", to="reduced")
                if placement == "host":
                    x, *rest = jax.device_put([x, *rest], jax.memory.Space.Host)
                results = list(TRANSFORMS[transform](call)(x.astype(dtype), *rest))
            return (
                [lax.pcast(y, "b", to="varying") for y in results]
                if placement == "reduced"
                else results
            )

        if placement.startswith("auto in"):
            options = {"axis_names": {"b"}, "check_vma": placement.endswith("shard_map")}
            return jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P("b"), **options)
        if placement not in ("shard_map", "unchecked", "reduced"):
            return body
        check_vma = placement != "unchecked"
        return jax.shard_map(body, mesh=mesh, out_specs=P(("a", "b")), check_vma=check_vma)

    if placement not in ("none", "host"):
        operands = jax.device_put(operands, [NamedSharding(mesh, spec) for spec in specs])
    current = mesh if placement.endswith("set_mesh") else None
    return Program(
        f"{name}, {transform}, {placement} {shape} {specs}, {inner=} {outer=} {lowering=}",
        whole(call),
        whole(exact),
        operands,
        functools.partial(applied, outer, current),
        functools.partial(applied, lowering, current),
    )
