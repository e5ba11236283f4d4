"""Turns a batch's ids into row numbers, under FBGEMM's bounds modes."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refimpl.embedding import ids
from refimpl.embedding.duplicates import UNUSED
from refimpl.embedding.tables.layout import Batch

BOUNDS_MODES = ("fatal", "warning", "ignore", "none")
_PRUNED = -1


class BoundsReport(NamedTuple):
    """How many ids are outside their table, and how many offsets are wrong.

    If any offset is wrong, no id belongs to a table, and none is counted.
    """

    bad_ids: Array
    bad_offsets: Array


class Lookups(NamedTuple):
    """Attributes:
    rows: Each id's row number; `UNUSED` for padding and for ids that are dropped.
    offsets: Valid ones.
    is_refused: Whether the batch is an error.
    """

    rows: Array
    features: Array
    offsets: Array
    is_refused: Array


def _locate(batch: Batch, indices: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """Each id's feature, whether it is in a bag, and whether it is also outside its table."""
    offsets = ids.safe_offsets(offsets, len(indices))
    positions = jnp.arange(len(indices), dtype=jnp.int32)
    features = ids.segment_of_each(offsets[np.array(batch.first_bags[:-1], np.int32)], len(indices))
    sizes = jnp.array([batch.layout.specs[table][0] for table in batch.layout.features], jnp.int32)
    in_bag = positions < offsets[-1]
    return features, in_bag, in_bag & ((indices < 0) | (indices >= sizes[features]))


def refused_ids(mode: str, indices: Array, outside: Array) -> Array:
    if mode in ("warning", "ignore"):
        return outside & (indices == _PRUNED)
    return outside & (mode == "fatal")


_outside = jax.jit(lambda *arguments: _locate(*arguments)[2], static_argnums=0)


def count_bad(batch: Batch, indices: Array, offsets: Array) -> BoundsReport:
    """See `TableBatchedEmbedding.check_bounds`."""
    marks = _outside(batch, indices, offsets), ids.bad_offsets(offsets, len(indices))
    return BoundsReport(*(mark.sum(dtype=jnp.int32) for mark in marks))


def report(batch: Batch, mode: str, indices: Array, offsets: Array) -> None:
    """Raise or warn, as the bounds mode says."""
    ids.require_offsets(offsets, len(indices))
    outside = _outside(batch, indices, offsets)
    ids.require(refused_ids(mode, indices, outside), indices, "ids must be rows of their tables")
    if mode != "warning":
        return
    count = outside.sum()
    if isinstance(count, jax.core.Tracer):
        lax.cond(count > 0, lambda: jax.debug.callback(_warn, count), lambda: None)
    else:
        _warn(count)


def _warn(count: Array) -> None:
    if count:
        warnings.warn(f"{count} ids are outside their tables, and stand for row 0", stacklevel=5)


@functools.partial(jax.jit, static_argnums=(0, 1))
def resolve(batch: Batch, mode: str, indices: Array, offsets: Array) -> Lookups:
    """A batch that is an error gets empty bags."""
    layout = batch.layout
    features, in_bag, outside = _locate(batch, indices, offsets)
    is_refused = (
        ids.bad_offsets(offsets, len(indices)).any() | refused_ids(mode, indices, outside).any()
    )
    firsts = jnp.array([layout.rows_of([table]).start for table in layout.features], jnp.int32)
    rows = jnp.where(outside, 0, indices) + firsts[features]
    dropped = ~in_bag | is_refused | (outside & (mode == "none"))
    return Lookups(
        jnp.where(dropped, UNUSED, rows), features, jnp.where(is_refused, 0, offsets), is_refused
    )
