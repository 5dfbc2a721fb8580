"""Benchmarks; run `python -m benchmarks` in the checkout."""
