"""Benchmarks beside PyTorch and JAX. `python -m benchmarks [NAME ...]` runs them."""
