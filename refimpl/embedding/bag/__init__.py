"""PyTorch's `embedding_bag`."""

from refimpl.embedding.bag.function import embedding_bag

__all__ = ["embedding_bag"]
