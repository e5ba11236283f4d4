"""Joins the batches of several ranks into the batch that a single process would have had."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refimpl.arith.xla.loops import running_count
from refimpl.embedding import ids
from refimpl.embedding.duplicates import UNUSED
from refimpl.embedding.sharded.placement import as_integers
from refimpl.embedding.tables.layout import Batch


class Joined(NamedTuple):
    """Ids by feature, then rank, then bag. If a rank's offsets are bad, so are these.

    Attributes:
        sources: Where each id stood among the ranks' ids; `UNUSED` for padding.
    """

    indices: Array
    offsets: Array
    sources: Array

    def in_order(self, per_id: Array | None) -> Array | None:
        """From a value for each id of each rank."""
        if per_id is None:
            return None
        return as_integers(lambda x: _taken(x, self.sources), per_id)

    def by_rank(self, per_id: Array) -> Array:
        """Back in the ranks' order, with zeros for their padding."""
        return as_integers(lambda x: jnp.zeros_like(x).at[self.sources].set(x, mode="drop"), per_id)


def _taken(values: Array, sources: Array) -> Array:
    return values.at[sources].get(mode="fill", fill_value=0)


def repeated(batch: Batch, ranks: int) -> Batch:
    """The shape of so many ranks' batches, joined."""
    sizes = [(size,) * ranks if batch.is_variable else (size * ranks,) for (size,) in batch.sizes]
    return Batch(batch.layout, tuple(sizes), batch.is_variable)


def join(batch: Batch, indices: Array, offsets: Array) -> Joined:
    """`indices` and `offsets` have a row for each rank, whose own shape is `batch`."""
    (ranks, capacity), edges = indices.shape, np.array(batch.first_bags, np.int32)
    is_bad = jax.vmap(ids.bad_offsets, (0, None))(offsets, capacity).any()
    offsets = jnp.where(is_bad, 0, offsets)
    sizes = [part.ravel() for part in jnp.split(jnp.diff(offsets), edges[1:-1].tolist(), axis=1)]
    bounds = running_count(jnp.concatenate([jnp.zeros(1, jnp.int32), *sizes]))

    # A rank's ids for one feature move as one piece.
    origins = offsets[:, edges[:-1]] + capacity * jnp.arange(ranks, dtype=jnp.int32)[:, None]
    lengths = jnp.diff(offsets[:, edges]).T.ravel()
    targets = running_count(lengths) - lengths
    positions = jnp.arange(indices.size, dtype=jnp.int32)
    shifts = (origins.T.ravel() - targets)[ids.segment_of_each(targets, indices.size)]
    sources = jnp.where(positions < bounds[-1], positions + shifts, UNUSED)
    return Joined(_taken(indices.ravel(), sources), jnp.where(is_bad, -1, bounds), sources)
