"""Runs every op with a persistent compilation cache, and prints the hits and misses as JSON.

Takes the cache's folder, and then a vendor if it is to run on the host layer.
"""

import collections
import json
import sys

import jax
import numpy as np
from host import layer

folder, *vendor = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", folder)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if vendor:
    jax.config.update("jax_platforms", "cpu")
    layer.Layer(*vendor, None, multiprocessors=4)

import jax_halfops as ho  # noqa: E402
from jax_halfops._core import extension  # noqa: E402
from jax_halfops._ragged import native as ragged  # noqa: E402


def loss(x, w, bias):
    options = {"implementation": "native"}
    y = ho.fast_gelu(ho.batched_dot(ho.dense(x, w, bias, **options), w, **options), **options)
    return ho.top_k(y, 4, **options)[0].sum()


events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
rng = np.random.default_rng(0)
x, w, bias = (rng.normal(0, 0.1, shape).astype(np.float16) for shape in [(8, 32), (32, 32), 32])
# Over two CPU devices, or whatever GPUs there are: sharding must not spoil the key.
devices = jax.devices()[:2]
results = []
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.sharding.Mesh(devices, ("rows",), axis_types=(kind,))
    rows = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    with jax.set_mesh(mesh):
        results.append(np.asarray(jax.jit(jax.grad(loss, 1))(rows, w, bias)).tolist())

# The switch divides the rows among Auto axes, and guesses how the matrices are stored.
if ragged.TARGET in extension.TARGETS:
    ho.accelerate()
    whole = jax.NamedSharding(jax.sharding.Mesh(devices, ("rows",)), jax.P())
    types = [((65536, 256), "bfloat16"), ((64, 256, 256), "bfloat16"), ((64,), "int32")]
    switched = jax.jit(lambda x, w, sizes: jax.lax.ragged_dot(x, w.mT, sizes))
    lowered = switched.lower(*(jax.ShapeDtypeStruct(*x, sharding=whole) for x in types))
    assert ragged.TARGET in lowered.compile().as_text()
print(
    json.dumps({"hits": events["cache_hits"], "misses": events["cache_misses"], "results": results})
)
