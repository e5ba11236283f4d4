"""Where pickled states look for their class."""

from refimpl.optim.adam import AdamState

__all__ = ["AdamState"]
