"""Drives and records the real kernels. Nothing here imports JAX."""
