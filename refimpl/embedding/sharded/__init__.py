"""Table-batched embeddings on a mesh of devices."""

from refimpl.embedding.sharded.module import ShardedTableBatchedEmbedding

__all__ = ["ShardedTableBatchedEmbedding"]
