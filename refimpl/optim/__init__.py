"""Optimizers: an update rule per file, and one adapter that makes it an Optax transform."""
