"""Checks the shapes that describe tables and their batches."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from refimpl.arguments import float_array
from refimpl.embedding import ids
from refimpl.embedding.tables.layout import Batch, Layout

BatchSizes = Sequence[Sequence[int]] | None


def checked_table(name: str, table: Any) -> Any:
    """A NumPy array is checked by its first row and stays on the host: it may fit no device."""
    if isinstance(table, np.ndarray) and table.ndim:
        float_array(name, table[:1])
        return table
    return float_array(name, table)


def checked_layout(specs: Sequence[tuple[int, int]], features: Sequence[int] | None) -> Layout:
    """The arguments `embedding_specs` and `feature_table_map`."""
    if not len(specs) or any(np.shape(spec) != (2,) or min(spec) < 1 for spec in specs):
        raise ValueError(f"embedding_specs must be positive (rows, dim) pairs, got {specs}")
    pairs = tuple((operator.index(rows), operator.index(dim)) for rows, dim in specs)
    if (total := sum(rows for rows, _ in pairs)) >= ids.LARGEST:
        raise ValueError(f"the tables have {total} rows in all; the limit is 2**31 - 2")
    tables = tuple(range(len(pairs)) if features is None else map(operator.index, features))
    if not tables or not set(tables) <= set(range(len(pairs))):
        raise ValueError(
            f"feature_table_map must name tables 0 to {len(pairs) - 1}, got {features}"
        )
    return Layout(pairs, tables)


def checked_sizes(sizes: Any, features: int) -> tuple[tuple[int, ...], ...]:
    """The argument `batch_sizes`."""
    if any(isinstance(size, jax.core.Tracer) for size in jax.tree.leaves(sizes)):
        raise TypeError("batch_sizes fixes the output's shape, so it must be static under jit")
    problem = f"batch_sizes must list a count for each rank, for each of the {features} features"
    try:
        checked = tuple(tuple(map(operator.index, row)) for row in sizes)
    except TypeError:
        raise TypeError(problem) from None
    if (
        len(checked) != features
        or len({*map(len, checked)}) > 1
        or min(sum(checked, ()), default=-1) < 0
    ):
        raise ValueError(f"{problem}; got {sizes}")
    return checked


def checked_batch(layout: Layout, pooling: str, entries: int, sizes: BatchSizes) -> Batch:
    """The bags that so many offsets stand for."""
    features, bags = len(layout.features), entries - 1
    if sizes is None:
        if bags < 0 or bags % features:
            raise ValueError(
                f"offsets must have {features} * batch + 1 entries for {features} features, "
                f"got {entries}"
            )
        return Batch(layout, ((bags // features,),) * features, False)
    if pooling == "none":
        raise ValueError("batch_sizes needs pooling, as in FBGEMM")
    batch = Batch(layout, checked_sizes(sizes, features), True)
    if batch.first_bags[-1] != bags:
        raise ValueError(
            f"offsets must have {batch.first_bags[-1] + 1} entries for these batch_sizes, "
            f"got {entries}"
        )
    return batch
