"""Embedding bags: PyTorch's function, and FBGEMM's table-batched module."""
