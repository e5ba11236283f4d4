"""Where pickled states look for their class."""

from refimpl.optim._engine.rows import RowwiseState

__all__ = ["RowwiseState"]
