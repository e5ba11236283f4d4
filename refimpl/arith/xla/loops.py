"""Accumulation in a fixed order, without XLA's reduce or scatter, whose order is free."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from refimpl.arith.base import Arithmetic

Combine = Callable[[Array, Any], Array]

_LONGEST_UNROLLED = 256
_NARROWING, _NARROWEST = 16, 64
_STRIDE = 8


def at(array: Array, index: Array) -> Array:
    """`array[index]` for a scalar index, which is clamped."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def running_count(steps: Array) -> Array:
    """The cumulative sum, as int32. On a CPU a plain loop is several times faster than XLA's."""

    def serial(steps: Array) -> Array:
        return lax.scan(lambda total, step: (total + step,) * 2, steps[0] * 0, steps)[1]

    steps = steps.astype(jnp.int32)
    parallel = functools.partial(jnp.cumsum, dtype=jnp.int32)
    return lax.platform_dependent(steps, cpu=serial, default=parallel) if len(steps) else steps


def in_order(ar: Arithmetic, combine: Combine, terms: Any, start: Array | None = None) -> Array:
    """Fold a tree of arrays over axis 1, from `start` or from zero."""
    first = jax.tree.leaves(terms)[0]
    length = first.shape[1]
    if start is None:
        # Of the right type under shard_map, and no constant that XLA could fold into the sum.
        start = jnp.where(jnp.isnan(first[:, 0]), first[:, 0], 0) if length else first.sum(1)
    if ar.is_serial and length <= _LONGEST_UNROLLED:
        columns = (jax.tree.map(lambda x, i=i: x[:, i], terms) for i in range(length))
        return functools.reduce(combine, columns, start)
    terms = jax.tree.map(lambda x: x.swapaxes(0, 1), terms)
    return lax.scan(lambda total, x: (combine(total, x), None), start, terms)[0]


def over_segments(
    ar: Arithmetic, combine: Combine, zero: Array, starts: Array, ends: Array
) -> Array:
    """For each segment, fold `combine(total, position)` over `range(start, end)`, from `zero`."""

    def advance(total: Array, position: Array, end: Array) -> Array:
        return jnp.where(position < end, combine(total, jnp.minimum(position, end - 1)), total)

    totals = jnp.broadcast_to(zero, (len(starts), *zero.shape))
    if not len(starts):
        return totals
    if ar.is_serial:
        totals, starts = _while_crowded(jax.vmap(advance), totals, starts, ends)
        return _one_by_one(combine, totals, starts, ends)
    return _side_by_side(jax.vmap(advance), totals, starts, ends)


def _while_crowded(
    advance: Callable[..., Array], totals: Array, starts: Array, ends: Array
) -> tuple[Array, Array]:
    """Advance all segments together while enough have work: threads and cache misses overlap."""

    threshold = jnp.float32(_STRIDE / 4)

    def is_crowded(state: tuple[Array, Array]) -> Array:
        work = jnp.clip(ends - state[1], 0, _STRIDE).mean(dtype=jnp.float32)
        # A maximum, by way of a sort: without one, XLA runs the whole loop on a single thread.
        return lax.sort(jnp.stack([work, threshold]))[1] > threshold

    def stride(state: tuple[Array, Array]) -> tuple[Array, Array]:
        totals, starts = state
        for offset in range(_STRIDE):
            totals = advance(totals, starts + offset, ends)
        return totals, starts + _STRIDE

    # Most rows of a gradient have only one term.
    return lax.while_loop(is_crowded, stride, (advance(totals, starts, ends), starts + 1))


def _one_by_one(combine: Combine, totals: Array, starts: Array, ends: Array) -> Array:
    """One flat loop over all positions, which XLA:CPU compiles into a single kernel."""
    count, is_busy = len(starts), starts < ends
    places = jnp.where(is_busy, running_count(is_busy) - 1, count)
    busy = jnp.zeros_like(starts).at[places].set(jnp.arange(count, dtype=jnp.int32), mode="drop")

    def iteration(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        totals, place, taken = state
        segment = at(busy, place)
        position = at(starts, segment) + taken
        total = combine(at(totals, segment), position)
        totals = lax.dynamic_update_index_in_dim(
            totals, total, segment, 0, allow_negative_indices=False
        )
        is_last = position + 1 == at(ends, segment)
        return totals, place + is_last, jnp.where(is_last, 0, taken + 1)

    zero, iterations = jnp.int32(0), jnp.maximum(ends - starts, 0).sum(dtype=jnp.int32)
    return lax.fori_loop(zero, iterations, iteration, (totals, zero, zero))[0]


def _side_by_side(
    advance: Callable[..., Array], totals: Array, starts: Array, ends: Array
) -> Array:
    """Advance all segments together, longest first, and narrow the front as they end.

    So only the last few wait for a long segment, and the work stays in proportion to the
    number of positions.
    """

    def run(front: Array, starts: Array, ends: Array, first: Array, last: Array) -> Array:
        return lax.fori_loop(first, last, lambda i, x: advance(x, starts + i, ends), front)

    width, reached = len(starts), jnp.int32(0)
    if width <= _NARROWEST:
        return run(totals, starts, ends, reached, (ends - starts).max())
    identity = jnp.arange(width, dtype=jnp.int32)
    _, by_length = lax.sort_key_val(starts - ends, identity)
    starts, ends = starts[by_length], ends[by_length]
    while width:
        narrower = width // _NARROWING if width > _NARROWEST else 0
        until = ends[narrower] - starts[narrower]
        front = run(totals[:width], starts[:width], ends[:width], reached, until)
        totals = lax.dynamic_update_slice_in_dim(totals, front, 0, 0)
        width, reached = narrower, until
    return totals[identity.at[by_length].set(identity)]
