"""Optimizers, one a file: its state, its formula and its factory. `_engine` has the rest."""
