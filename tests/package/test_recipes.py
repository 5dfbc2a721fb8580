"""The documents' own code in bfloat16, against float64, gradients included.

On a GPU the sizes are those of real models. On a CPU they are narrower, but still have the long
sums and the close scores that go wrong in bfloat16.
"""

import functools
import importlib
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dot.oracle import BF16, F32, wide
from sample import oracle as sampling
from scipy import special

import jax_halfops as ho
from benchmarks.cases import stock
from package import documents, layers_reference

ROUNDING = 2**-8  # The most that rounding to bfloat16 changes a number, relative to it.


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)

    def draw(*shape, scale=1.0):
        """Multiples of a power of two, so that float32 holds their sums of products exactly.

        Scores then have the same order as in float64, unless the recipe rounds them.
        """
        step = 2 ** np.floor(np.log2(scale / 16))
        return (
            np.rint(rng.standard_normal(shape, F32) * float(scale / step)) * float(step)
        ).astype(BF16)

    return draw


def size(on_gpu, on_cpu):
    return on_gpu if jax.default_backend() == "gpu" else on_cpu


def jit(function):
    """Tuning or optimising these programs would take longer than running them.

    On a CPU, JAX 0.10.0 aborts if YNNPACK sums a padded array, such as the gradient of a slice.
    """
    on_cpu = {"xla_backend_optimization_level": 0, "xla_cpu_experimental_ynn_fusion_type": ""}
    return jax.jit(function, compiler_options=size({"xla_gpu_autotune_level": 0}, on_cpu))


def cpu_mesh(**sizes):
    kinds = (jax.sharding.AxisType.Explicit,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=jax.devices("cpu"))


def both_passes(function, operands):
    """The results, and the gradients of a weighted sum of them.

    The weights are mostly positive, since a long sum in bfloat16 stalls on terms of one sign.
    """

    def weighted_sum(*operands):
        results = function(*operands)
        total = 0
        for y in jax.tree.leaves(results):
            weights = (jnp.arange(y.size) % 7 - 1).reshape(y.shape)
            total += (y * weights.astype(F32)).sum()
        return total, results

    gradients, results = jit(jax.grad(weighted_sum, range(len(operands)), True))(*operands)
    return jax.device_get({"result": results, "gradient": gradients})


def in_float64(function, operands):
    with jax.enable_x64():
        return both_passes(function, jax.tree.map(wide, operands))


def assert_close(actual, exact, roundings):
    """Each array is within that many roundings as a whole, and each row within four times as many.

    One token at the wrong expert, or one stalled sum, thus fails. A row counts as at least as large
    as the average one, since its terms may cancel.
    """
    errors = {}
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(exact), strict=True):
        assert x.shape == y.shape
        wrong, right = (np.square(np.atleast_1d(z)).sum(-1) for z in (wide(x) - y, y))
        worst = (wrong / np.maximum(right, right.mean())).max()
        error = np.sqrt(np.maximum(wrong.sum() / right.sum(), worst / 16)) / ROUNDING
        errors[jax.tree_util.keystr(path)] = float(error)
    assert not {name: error for name, error in errors.items() if not error <= roundings}


def check(recipe, reference, *operands, roundings=2):
    assert_close(both_passes(recipe, operands), in_float64(reference, operands), roundings)


def best(scores, k):
    return jnp.argsort(-scores, stable=True)[..., :k]


def only_best(scores, k, values):
    """`values` where the score is among the k best of its row, and zero elsewhere."""
    return values * jax.nn.one_hot(best(scores, k), scores.shape[-1]).sum(-2)


def mixture(expert, x, shares, *weights):
    """Applies every expert to every token, one expert at a time."""

    @jax.checkpoint
    def add(total, own):
        return total + own[0][:, None] * expert(x, *own[1:]), None

    return jax.lax.scan(add, jnp.zeros_like(x), (shares.T, *weights))[0]


def gated_layer(x, router, w_in, w_out):
    def expert(x, w_in, w_out):
        gate, up = jnp.split(x @ w_in, 2, -1)
        return (jax.nn.silu(gate) * up) @ w_out

    logits = x @ router
    return mixture(expert, x, only_best(logits, 8, jax.nn.softmax(logits)), w_in, w_out)


def layer_operands(normal, tokens, d, h):
    """The router's logits have a scale of 0.25, at which a softmax in bfloat16 makes many ties."""
    experts = normal(64, d, 2 * h, scale=d**-0.5), normal(64, h, d, scale=h**-0.5)
    return normal(tokens, d), normal(d, 64, scale=0.25 * d**-0.5), *experts


def of_experts(name, **given):
    route = documents.function("experts.md", "route")
    return documents.function("experts.md", name, route=route, **given)


def test_the_layer_of_experts(normal):
    operands = layer_operands(normal, *size((8192, 1024, 512), (256, 32, 16)))
    exact = in_float64(gated_layer, operands)
    for name in ("layer", "three_ops"):
        assert_close(both_passes(of_experts(name), operands), exact, 3)


def test_a_bias_for_each_expert(normal):
    recipe = documents.function("experts.md", "biased_experts")
    tokens, d = size((8192, 1024), (4000, 16))
    experts = np.arange(tokens, dtype=np.int32)[:, None] % 4

    def reference(x, w, bias):
        return mixture(lambda x, w, bias: x @ w + bias, x, np.eye(4)[experts[:, 0]], w, bias)

    operands = normal(tokens, d), normal(4, d, d, scale=d**-0.5), normal(4, d)
    check(lambda x, *weights: recipe(x, experts, *weights), reference, *operands)


def from_recipes(name, **given):
    for helper in ("linear", "rms_norm", "gpt_oss_experts"):
        given[helper] = documents.function("recipes.md", helper)
    return documents.function("recipes.md", name, **given)


@pytest.mark.parametrize("family", layers_reference.FAMILIES)
def test_a_public_models_layer_is_that_of_transformers(family):
    pairs = ((*name.split(".", 1), x) for name, x in np.load(layers_reference.RECORDED).items())
    w = {name: x for each, name, x in pairs if each == family}
    x, expected, recipe = w.pop("x"), w.pop("y"), jit(from_recipes(family))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(recipe(x, w), expected, rtol=1e-4, atol=1e-4)
        y = recipe(*jax.tree.map(lambda x: x.astype(BF16), (x, w)))
    assert y.dtype == BF16
    assert_close(y, wide(expected), 3)


def test_an_adapter_on_quantized_experts(normal):
    tokens, d, h = size((4096, 1024, 512), (256, 64, 32))
    x, router, *plain = layer_operands(normal, tokens, d, h)
    frozen = [ho.quantize(w.mT, "mxfp4") for w in plain]
    adapters = [
        (normal(64, k, 8, scale=k**-0.5).astype(F32), normal(64, 8, n, scale=0.25).astype(F32))
        for _, k, n in map(np.shape, plain)
    ]
    layer, route = from_recipes("adapted_layer"), documents.function("experts.md", "route")
    matrices = [wide(q.dequantize()).mT for q in frozen]

    def reference(adapters, x):
        merged = (w + a @ b for w, (a, b) in zip(matrices, adapters, strict=True))
        return gated_layer(x, wide(router), *merged)

    def recipe(adapters, x):
        return layer(adapters, x, *route(x, router), *frozen)

    check(recipe, reference, adapters, x, roundings=3)


def test_master_weights_are_cast_once_outside_scan(normal):
    x, router, w_in, w_out = layer_operands(normal, 64, 32, 16)
    names = "gate.weight", "experts.gate_up_proj", "experts.down_proj"
    arrays = (np.stack([w.mT, -w.mT]).astype(F32) for w in (router, w_in, w_out))
    stacked, layer = dict(zip(names, arrays, strict=True)), from_recipes("qwen3")
    recipe = functools.partial(from_recipes("stack"), layer)

    def loop(x, stacked):
        for i in range(2):
            x += layer(x, {name: w[i].astype(BF16) for name, w in stacked.items()})
        return x

    actual = both_passes(recipe, (x, stacked))
    assert {w.dtype for w in actual["gradient"][1].values()} == {F32}
    assert_close(actual, jax.tree.map(wide, both_passes(loop, (x, stacked))), 2)
    program = jax.make_jaxpr(jax.grad(lambda w: recipe(x, w).sum()))(stacked)
    scans = [each for each in program.eqns if each.primitive.name == "scan"]
    assert [{v.aval.dtype for v in x.invars if v.aval.ndim == 4} for x in scans] == [{BF16}] * 2


def on_a_mesh(page, name, mesh, specs):
    """A recipe of `shard_map` behind a router, which is its second operand."""
    layer = documents.function(page, name, mesh=mesh, specs=specs)
    route = documents.function("experts.md", "route")

    def recipe(x, router, *rest):
        return layer(*jax.reshard((x, *route(x, router), *rest), specs))

    return recipe


def test_the_layer_of_experts_on_many_devices(normal):
    mesh, operands = cpu_mesh(e=8), layer_operands(normal, 256, 32, 16)
    recipe = on_a_mesh("recipes.md", "parallel_layer", mesh, jax.P("e"))
    with jax.set_mesh(mesh):
        operands_on_mesh = jax.device_put(operands, jax.P())
        actual = both_passes(recipe, operands_on_mesh)
        assert summed_across_devices(recipe, operands_on_mesh) == ["f32"]
    assert_close(actual, in_float64(gated_layer, operands), 3)


def test_the_hidden_width_on_many_devices(normal):
    mesh, whole = cpu_mesh(e=8), jax.P()
    specs = whole, whole, whole, jax.P(None, None, "e"), jax.P(None, "e"), whole
    recipe = on_a_mesh("experts.md", "narrow_layer", mesh, specs)
    x, router, w_in, w_out = layer_operands(normal, 256, 32, 16)
    operands = x, router, tuple(np.split(w_in, 2, -1)), w_out, normal(64, 32).astype(F32)

    def reference(x, router, pair, w_out, b_out):
        shares = only_best(x @ router, 8, jax.nn.softmax(x @ router))
        return gated_layer(x, router, jnp.concatenate(pair, -1), w_out) + shares @ b_out

    with jax.set_mesh(mesh):
        operands_on_mesh = jax.device_put(operands, whole)
        actual = both_passes(recipe, operands_on_mesh)
        assert summed_across_devices(recipe, operands_on_mesh) == ["f32"]
    assert_close(actual, in_float64(reference, operands), 3)


def summed_across_devices(function, operands):
    """The dtypes of those sums. A CPU widens them, so that its results would hide a narrow one."""
    program = str(jax.make_jaxpr(function)(*operands))
    return re.findall(r"(\w+)\[[\d,]*\]\S* = (?:psum|reduce_scatter)", program)


def test_the_readmes_ops(normal):
    tokens, d = size((4096, 1024), (256, 64))
    x, w = normal(tokens, d, scale=d**-0.25), normal(8, d, d, scale=d**-0.25)

    def recipe(x, w, names=("y", "scores")):
        found = documents.run("README.md", "ho.moe", x=x, w=w)
        return [found[name] for name in names]

    def reference(x, w):
        shares = only_best(x[:, :8], 2, x[:, :8])
        y = jax.nn.gelu(mixture(lambda x, w: jax.nn.gelu(x @ w) @ w, x, shares, w))
        return [y, 0.125 * y @ y.T]

    check(recipe, reference, x, w)
    y, scores, drawn = jax.device_get(jit(lambda *x: recipe(*x, ("y", "scores", "tokens")))(x, w))
    # An error in a logit is a relative error in its probability.
    np.testing.assert_allclose(wide(scores), 0.125 * wide(y) @ wide(y).T, atol=ROUNDING)
    for token, row in zip(drawn[:64], scores[:64], strict=True):
        assert sampling.kept(row, temperature=0.7, top_p=0.9, slack=sampling.SLACK)[token]


def test_the_gelu_with_a_bias_and_a_gate(normal):
    def recipe(x, bias):
        names = documents.run("fast_gelu.md", "geglu", x=x, bias=bias)
        return [names[name] for name in ("y", "geglu", "dx", "dbias")]

    def reference(x, bias):
        y, pull_back = jax.vjp(lambda x, bias: jax.nn.gelu(x + bias), x, bias)
        return [y, jax.nn.gelu(x) * y, *pull_back(jnp.ones_like(y))]

    tokens, d = size((8192, 3072), (4096, 64))
    check(recipe, reference, normal(tokens, d), normal(d))


def test_the_mlp_of_dense_layers(normal):
    def recipe(x, *weights):
        return documents.function("dense.md", "mlp", x=x)(*weights)

    def reference(x, up, bias, down):
        return jax.nn.gelu(x @ up + bias) @ down

    d = size(768, 32)
    up, down = normal(d, 4 * d, scale=d**-0.5), normal(4 * d, d, scale=d**-0.5)
    operands = normal(size(32, 8), 512, d), up, normal(4 * d), down
    exact = in_float64(reference, operands)
    assert_close(both_passes(recipe, operands), exact, 2)
    # Only a call that is not differentiated fuses its GELU.
    assert_close(jit(recipe)(*operands), exact["result"], 2)


def test_scores_with_a_shared_mask(normal):
    def recipe(queries, keys, mask):
        given = {"queries": queries, "keys": keys, "mask": mask}
        return documents.run("batched_dot.md", "mask", **given)["scores"]

    shape = size(2048, 256), 4, size(49, 16), 32
    operands = normal(*shape), normal(*shape), normal(shape[2], shape[2])
    check(recipe, lambda queries, keys, mask: 32**-0.5 * queries @ keys.mT + mask, *operands)


def test_attention_under_a_checkpoint(normal):
    def recipe(queries, keys):
        return documents.run("batched_dot.md", "policy", queries=queries, keys=keys)["weights"]

    shape = size(32, 1), size(12, 1), 197, 64
    operands = normal(*shape, scale=2), normal(*shape, scale=2)
    check(recipe, lambda queries, keys: jax.nn.softmax(queries @ keys.mT / 8), *operands)


def test_the_hooks_of_flax_and_einsum(normal):
    def recipe(x, kernel, bias):
        names = documents.run("dot_general.md", "use_bias=False", x=x)
        with_bias = documents.run("dot_general.md", "widened_product", x=x, nn=names["nn"])["head"]
        params = {"params": {"kernel": kernel.astype(F32), "bias": bias.astype(F32)}}
        return names["head"].apply(params, x), with_bias.apply(params, x), names["scores"]

    d = size(768, 16)
    operands = normal(*size((64, 197), (64, 32)), d), normal(d, 1001, scale=d**-0.5), normal(1001)
    check(recipe, lambda x, kernel, bias: (x @ kernel, x @ kernel + bias, x @ x.mT), *operands)


def test_a_k_for_each_row(normal):
    scores = normal(64, size(128256, 4096))
    ks = np.arange(64, dtype=np.int32) % 4
    is_kept, recipe = np.arange(3) < ks[:, None], documents.function("top_k.md", "top_k_per_row")
    indices = np.argsort(-wide(scores), kind="stable")[:, :3]
    values, found = recipe(scores, ks)
    np.testing.assert_array_equal(found, np.where(is_kept, indices, scores.shape[1]))
    np.testing.assert_array_equal(wide(values) == -np.inf, ~is_kept)
    check(
        lambda scores: jnp.where(is_kept, recipe(scores, ks)[0], 0),
        lambda scores: jnp.where(is_kept, jnp.take_along_axis(scores, indices, -1), 0),
        scores,
        roundings=0,
    )


def test_the_exported_router(normal):
    d = size(2048, 64)
    x, w = normal(size(8192, 2048), d), normal(d, 64, scale=d**-0.5)
    route = documents.function("export.md", "route")
    saved = jax.export.export(route, disabled_checks=ho.export_checks())(x, w).serialize(1)
    loaded = jax.export.deserialize(saved).call

    def reference(x, w):
        scores = jax.nn.gelu(x @ w)
        return jnp.take_along_axis(scores, best(scores, 2), -1)

    check(lambda x, w: loaded(x, w)[0], reference, x, w)


def test_the_best_tokens_of_a_sharded_vocabulary(normal):
    operands = normal(64, 64), normal(64, 32768, scale=0.25), normal(32768)
    specs = jax.P("data"), jax.P(None, "model"), jax.P("model")
    with jax.set_mesh(cpu_mesh(data=2, model=4)):
        tokens = documents.function("sharding.md", "next_tokens")(*jax.device_put(operands, specs))
    x, w, bias = map(wide, operands)
    np.testing.assert_array_equal(tokens, np.argsort(-(x @ w + bias), kind="stable")[:, :4])


def test_the_mlp_in_shard_map(normal):
    mesh = cpu_mesh(data=2, model=4)
    recipe = documents.function("sharding.md", "mlp", mesh=mesh)
    operands = normal(4096, 64), normal(64, 256, scale=1 / 8), normal(256, 64, scale=1 / 16)
    with jax.set_mesh(mesh):
        specs = jax.P("data"), jax.P(None, "model"), jax.P("model")
        operands_on_mesh = jax.device_put(operands, specs)
        actual = both_passes(recipe, operands_on_mesh)
        assert summed_across_devices(recipe, operands_on_mesh) == ["f32"]
    assert_close(actual, in_float64(lambda x, up, down: jax.nn.gelu(x @ up) @ down, operands), 2)


@pytest.fixture
def requests(normal):
    """The inputs of the recipes for sampling."""
    rows = size(64, 2)
    keys = jax.random.split(jax.random.key(0), rows)
    return {"logits": normal(rows, size(128256, 50257), scale=3), "keys": keys}


def test_the_log_probabilities(requests):
    def recipe(logits, names=("chosen", "unfiltered")):
        found = documents.run(
            "sample.md", "log_probs", "unfiltered", **requests | {"logits": logits}
        )
        return [found[name] for name in names]

    logits = requests["logits"]
    tokens, kept = jax.device_get(jit(lambda x: recipe(x, ("tokens", "kept")))(logits))
    options = sampling.same_options(len(logits), temperature=0.7, top_p=0.9)
    sampling.assert_filtered(kept, logits, options)
    is_kept = wide(kept) > -np.inf

    def reference(logits):
        kinds = jnp.where(is_kept, logits, -jnp.inf) / 0.7, logits
        return [jnp.take_along_axis(jax.nn.log_softmax(x), tokens[:, None], -1) for x in kinds]

    actual, exact = both_passes(recipe, [logits]), in_float64(reference, [logits])
    assert_close(actual, exact, 1)
    np.testing.assert_allclose(wide(actual["result"]), exact["result"], atol=1e-4)


@pytest.mark.parametrize(
    ("phrase", "temperature", "min_p"),
    [("best, indices = ho.top_k(logits", 1, 0), ("likely", 0.7, 0.05)],
)
def test_sampling_among_exactly_k_tokens(requests, phrase, temperature, min_p):
    """Draws from one row many times, and compares the counts with the probabilities."""
    row, draws = requests["logits"][0, : size(None, 512)], 512
    keys = jax.random.split(jax.random.key(0), draws)
    recipe = jit(lambda **given: documents.run("sample.md", phrase, **given)["tokens"])
    counts = np.bincount(recipe(logits=np.tile(row, (draws, 1)), keys=keys), minlength=len(row))

    scores = np.where(sampling.kept(row, temperature, min_p=min_p), wide(row), -np.inf)
    scores[np.argsort(-scores, kind="stable")[50:]] = -np.inf
    is_kept = sampling.kept(scores, temperature, top_p=0.9)
    expected = draws * special.softmax(np.where(is_kept, scores / temperature, -np.inf))
    assert (abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def _ragged(lhs, rhs, sizes):
    groups = np.repeat(np.eye(len(sizes)), sizes, 0)
    return mixture(jnp.matmul, lhs, groups, rhs)


@pytest.mark.parametrize(
    "name", ["fast_gelu", "dense", "batched_dot", "dot_general", "ragged_dot", "combine"]
)
def test_a_docstrings_example(name, normal):
    m, d = size((16384, 1024), (2048, 32))
    x, heads = normal(m, d), normal(m // 256, 197, 64)
    sizes, choices = np.int32([m // 4, 3 * m // 4]), np.int32(np.arange(2 * m).reshape(m, 2) % 3)
    w = normal(2, d, d, scale=d**-0.5)
    reference, operands, arrange = {
        "fast_gelu": (lambda x: jax.nn.gelu(x + 1), [x], None),
        "dense": (lambda x, w, b: jax.nn.gelu(x @ w + b), [x, w[0], normal(d)], None),
        "batched_dot": (lambda x: 0.125 * x @ x.mT, [heads], None),
        "dot_general": (lambda x: x @ x.mT, [heads], None),
        "ragged_dot": (lambda x, w: _ragged(x, w, sizes), [x, w], lambda x, w: (w, x, sizes)),
        "combine": (
            lambda x, weights: 10 * x * weights.sum(1, keepdims=True),
            [x, abs(normal(m, 2))],
            lambda x, weights: (x, choices, weights),
        ),
    }[name]

    def recipe(*arrays):
        return documents.run_docstring(name, *(arrange(*arrays) if arrange else arrays))

    check(recipe, reference, *operands)


def test_the_example_of_experts(normal):
    module = importlib.import_module("examples.experts").Experts()

    def recipe(x, kernel, bias, w_in, w_out):
        params = {"router": {"kernel": kernel, "bias": bias}, "in": w_in, "out": w_out}
        return module.apply({"params": jax.tree.map(lambda w: w.astype(F32), params)}, x)

    def reference(x, kernel, bias, *weights):
        logits = x @ kernel + bias
        shares, is_chosen = jax.nn.softmax(logits), only_best(logits, 2, 1.0).astype(x.dtype)
        y = mixture(lambda x, a, b: jax.nn.gelu(x @ a) @ b, x, is_chosen * shares, *weights)
        return y, 8 * (is_chosen.mean(0) / 2) @ shares.mean(0)

    tokens, d = size((16384, 512), (2048, 32))
    router = normal(d, 8, scale=0.25 * d**-0.5), normal(8, scale=0.25)
    experts = normal(8, d, 4 * d, scale=d**-0.5), normal(8, 4 * d, d, scale=d**-0.5)
    check(recipe, reference, normal(tokens, d), *router, *experts)


def in_both_precisions(name):
    """An example, and a copy of it on stock JAX in which every named dtype is float64.

    test_examples.py compares these models with other libraries. Here only precision is in question.
    """
    example = importlib.import_module(f"examples.{name}")
    copy = stock.twin(example)
    copy.jnp = types.SimpleNamespace(**vars(jnp) | dict.fromkeys(["float16", "float32"], "float64"))
    return example, copy


def layer_weights(normal, matrices, norms, transpose):
    weights = {}
    for name, (inputs, outputs) in matrices.items():
        matrix = normal(inputs, outputs, scale=inputs**-0.5)
        weights[f"{name}.weight"] = matrix.T if transpose else matrix
        weights[f"{name}.bias"] = normal(outputs, scale=0.1)
    for name, width in norms.items():
        weights[f"{name}.weight"] = 1 + normal(width, scale=0.1)
        weights[f"{name}.bias"] = normal(width, scale=0.1)
    return jax.tree.map(lambda w: w.astype(BF16), weights)


def text(*shape):
    """A few tokens fill most places, so their rows of an embedding's gradient are long sums."""
    return np.minimum(np.random.default_rng(0).zipf(2, shape), 999).astype(np.int32)


def test_the_example_of_search(normal, monkeypatch):
    example, copy = in_both_precisions("search")
    for module in example, copy:
        monkeypatch.setattr(module, "LAYERS", 1)
    d, tokens = size(384, 48), text(*size((256, 128), (128, 32)))
    mask = np.arange(tokens.shape[1]) <= 8 + np.arange(len(tokens))[:, None]
    layer = "encoder.layer.0"
    squares = "self.query", "self.key", "self.value", "output.dense"
    matrices = {f"{layer}.attention.{name}": (d, d) for name in squares}
    matrices |= {f"{layer}.intermediate.dense": (d, 4 * d), f"{layer}.output.dense": (4 * d, d)}
    norms = "embeddings", f"{layer}.attention.output", f"{layer}.output"
    weights = layer_weights(normal, matrices, {f"{x}.LayerNorm": d for x in norms}, True)
    for name, rows in {"word": 1000, "position": 128, "token_type": 2}.items():
        weights[f"embeddings.{name}_embeddings.weight"] = normal(rows, d)
    # A softmax ignores the keys' bias, whose gradient is therefore only rounding errors.
    fixed = {name: weights.pop(name) for name in [f"{layer}.attention.self.key.bias"]}

    def model(module):
        return lambda weights: module.encode.__wrapped__(weights | fixed, tokens, mask)

    check(model(example), model(copy), weights, roundings=4)


def test_the_example_of_sampling(normal):
    d, tokens = size(768, 64), text(*size((64, 128), (1024, 4)))
    matrices = {"attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
    matrices |= {"mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
    matrices = {f"h.0.{name}": shape for name, shape in matrices.items()}
    weights = layer_weights(
        normal, matrices, dict.fromkeys(["h.0.ln_1", "h.0.ln_2", "ln_f"], d), False
    )
    weights |= {"wte.weight": normal(1000, d), "wpe.weight": normal(128, d)}

    def model(module):
        def logits(weights):
            empty = jnp.zeros((*tokens.shape, d // 64, 64), weights["wte.weight"].dtype)
            return module.forward(weights, tokens, [(empty, empty)], 0)[0]

        return logits

    check(*map(model, in_both_precisions("sampling")), weights, roundings=4)
