"""The trace format, specified in docs/traces.md. Reading needs no torch, and writing no JAX."""
