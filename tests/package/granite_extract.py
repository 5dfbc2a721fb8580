"""A few of Granite's real experts, with the activations and the routing that they really get.

`python -m package.granite_extract FOLDER`, with the checkout and `tests` on the path, writes them
for a machine that cannot download the model.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from examples import granite

LAYERS = 0, 12, 23
EXPERTS = 3  # Each layer's busiest. The choices of the others are dropped.
TOKENS = 256


def write(folder, model=granite.MODEL):
    checkpoint = granite.Checkpoint(model)
    config, text = checkpoint.config, granite.chat(" ".join(topics["specialnames"].split()))
    tokens = np.int32(checkpoint.tokenizer.encode(text).ids[:TOKENS])
    x = granite.embed(config, checkpoint.ends(jnp.bfloat16), tokens)
    cache = granite.empty_cache(config, TOKENS, jnp.bfloat16)
    for i in range(max(LAYERS) + 1):
        w = checkpoint.layer(i, jnp.bfloat16)
        if i in LAYERS:
            attended, _ = granite.attend(config, w, x, cache, 0)
            h, experts, weights = map(np.asarray, granite.route(config, w, attended))
            busiest = np.argsort(-np.bincount(experts.ravel()))[:EXPERTS]
            is_kept = experts[..., None] == busiest
            experts = np.int32(np.where(is_kept.any(-1), is_kept.argmax(-1), -1))
            w_in, w_out = (np.asarray(w[name])[busiest] for name in granite.EXPERTS)
            arrays = {"x": h, "experts": experts, "weights": weights, "w_in": w_in, "w_out": w_out}
            save_file(arrays, folder / f"layer_{i}.safetensors", {"source": granite.MODEL})
        x, _ = granite.layer(config, w, x, cache, 0)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    write(Path(sys.argv[1]))
