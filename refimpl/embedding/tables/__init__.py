"""FBGEMM's table-batched embeddings, with their fused optimizers."""

from refimpl.embedding.tables.module import TableBatchedEmbedding

__all__ = ["TableBatchedEmbedding"]
