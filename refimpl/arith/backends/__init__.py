"""The implementations of `Arithmetic`, and the exact algorithms that they are made of."""
