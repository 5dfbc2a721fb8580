"""What is timed: a module for each op, and the whole programs."""

# Each op's module, and its public name.
OPS = {"top_k": "top_k", "gelu": "fast_gelu", "dot": "batched_dot", "dense": "dense"}
# These have suites and results of their own.
OTHER_OPS = ("ragged", "experts", "moe", "quantized", "sample")
