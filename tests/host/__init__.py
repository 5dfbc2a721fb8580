"""A host version of csrc/gpu/, on which the tests run the real kernels with no GPU."""
