"""FBGEMM's fused backward pass: merge each row's gradients, and update it in place."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from refimpl import arith
from refimpl.arith import SCALARS, Arithmetic, casts
from refimpl.arith.xla.fences import after, no_derivative
from refimpl.arith.xla.loops import at
from refimpl.embedding.duplicates import UNUSED, find_runs
from refimpl.embedding.pooling import pool
from refimpl.embedding.tables import gpu
from refimpl.embedding.tables.bounds import Lookups
from refimpl.embedding.tables.config import Config, TableState, bag_sizes
from refimpl.optim._engine.rows import RowRule, Store
from refimpl.optim._engine.rule import Doubles, Slots
from refimpl.optim.rowwise import RowwiseAdagrad

# Rows are updated a chunk at a time. On a CPU it stays in the cache.
_LARGEST_CHUNK, _SERIAL_CHUNK_ELEMENTS = 16384, 1 << 19


class Merge(NamedTuple):
    """Runs of equal rows, and in their order what each id adds to its row's gradient.

    Attributes:
        sources: A row of its block's `gradients`.
        shares: On a GPU, a mean's factor, which scales that row before it is added.
        has_shrunk_blocks: On ROCm, whether fewer warps share a long run.
        places: Where each of `rows` lies in its block, if the tables are sharded.
    """

    rows: Array
    starts: Array
    sources: Array
    scales: Array | None
    gradients: dict[int, Array]
    shares: Array | None
    has_shrunk_blocks: Array | None
    places: Array | None = None


@arith.kernel(0, returns_words=True)
def plan_merge(config: Config, lookups: Lookups, grad_out: Array, scales: Array | None) -> Merge:
    """Sort the batch by row, so that duplicates are added in input order."""
    grad_out, scales = no_derivative((grad_out, scales))
    gradients, sources = config.gradient_rows(grad_out, lookups)
    shares = None
    if config.pooling == "mean":
        share = SCALARS.div(SCALARS.load(1.0), bag_sizes(lookups))
        if config.build.on_gpu:
            shares = casts.narrow(share, config.precision.dtype, keep_subnormals=True)
        else:
            share = share if scales is None else SCALARS.mul(share, casts.widen(scales, True))
            scales = casts.narrow(share, config.precision.dtype, keep_subnormals=True)
    is_shrunk = gpu.has_shrunk_blocks(config.build, lookups.offsets)
    spare = min(len(sources), _LARGEST_CHUNK)
    if scales is None and shares is None:
        runs = find_runs(lookups.rows, spare, labels=jnp.maximum(sources, 0))
        return Merge(runs.ids, runs.starts, runs.order, None, gradients, None, is_shrunk)
    runs = find_runs(lookups.rows, spare)
    sources, scales, shares = jax.tree.map(lambda x: x[runs.order], (sources, scales, shares))
    return Merge(runs.ids, runs.starts, sources, scales, gradients, shares, is_shrunk)


@arith.kernel(0, 1)
def step(
    config: Config,
    rule: RowRule,
    state: TableState,
    merge: Merge | None,
    is_refused: Array,
    hyper: Doubles,
    key: Array | None,
    iteration: Array | None,
    peaks: list[Slots] | None,
) -> TableState:
    """The state after one step. A batch that is refused changes nothing.

    `peaks` has the largest value of each slot, if other devices hold some of the rows.
    """
    state, hyper = no_derivative((state, hyper))
    iteration = optax.safe_increment(state.iter) if iteration is None else iteration
    scalars = rule.scalars(hyper | rule.shared(peaks or list(state.slots)), iteration, state.iter)
    advanced = (
        optax.safe_increment(state.count),
        iteration,
        rule.update_shared(state.shared, scalars),
    )
    count, iteration, shared = jax.tree.map(
        functools.partial(jnp.where, is_refused), (state.count, state.iter, state.shared), advanced
    )
    weights, slots = list(state.weights), list(state.slots)
    for block in merge.gradients if merge else ():
        weights[block], slots[block] = arith.run(
            functools.partial(_update_block, config, rule, block),
            config.precision,
            (weights[block], slots[block]),
            (merge, scalars | shared, key),
            opaque=arith.opaque_int(weights[block]),
        )
    return TableState(count, iteration, tuple(weights), tuple(slots), shared, state.dtype)


def _update_block(
    config: Config,
    rule: RowRule,
    block: int,
    ar: Arithmetic,
    stored: tuple[Array, Slots],
    inputs: Any,
) -> tuple[Array, Slots]:
    merge, scalars, key = inputs
    if not len(merge.gradients[block]):
        return stored
    layout = config.batch.layout
    origin = layout.rows_of(layout.blocks[block]).start
    size = min(len(merge.sources), len(stored[0]), _LARGEST_CHUNK)
    if ar.is_serial:
        size = min(size, max(_SERIAL_CHUNK_ELEMENTS // stored[0].shape[1], 1))

    sum_runs = _run_summer(config, ar, merge, merge.gradients[block])

    def update_chunk(rule: RowRule, first: Array, end: Array, chunk: Array, stored: Any) -> Any:
        first = first + chunk * size
        bounds = lax.dynamic_slice_in_dim(merge.starts, first, size + 1)
        runs = first + jnp.arange(size, dtype=jnp.int32)
        is_ours = runs < end
        numbers = lax.dynamic_slice_in_dim(merge.rows, first, size)
        rows = numbers - origin
        if merge.places is not None:
            rows = lax.dynamic_slice_in_dim(merge.places, first, size)
        rows = jnp.where(is_ours, rows, UNUSED)
        starts, ends = bounds[:-1], jnp.where(is_ours, bounds[1:], bounds[:-1])
        g = sum_runs(runs, starts, ends)

        weights, slots = jax.tree.map(
            lambda x: casts.unpacked(x.at[rows].get(mode="clip")).reshape(size, -1), stored
        )
        store = _rounding(ar, config, key, numbers)
        new = rule.update_rows(ar, config.as_cached(weights), g, slots, scalars, store)

        def put(rows: Array, whole: Array, part: Array) -> Array:
            part = casts.packed(part.reshape(size, *whole.shape[1:]))
            if part.dtype != whole.dtype:  # Back from a narrower cache.
                part = casts.promote_half(casts.unpacked(part))
            return whole.at[rows].set(part, mode="drop")

        table = put(rows, stored[0], new[0])
        return table, jax.tree.map(functools.partial(put, after(rows, table)), stored[1], new[1])

    for variant, span in _spans(config, rule, block):
        first, end = ((merge.rows < edge).sum(dtype=jnp.int32) for edge in (span.start, span.stop))
        body = functools.partial(update_chunk, variant, first, end)
        stored = lax.fori_loop(jnp.int32(0), (end - first + size - 1) // size, body, stored)
    return stored


def _run_summer(
    config: Config, ar: Arithmetic, merge: Merge, gradients: Array
) -> Callable[[Array, Array, Array], Array]:
    """Gives the gradients of rows, from the numbers, starts and ends of their runs."""

    def scaled(row: Array, position: Array) -> Array:
        if merge.shares is None:
            return row
        return ar.store(ar.mul(ar.load(row), ar.load(at(merge.shares, position))), row.dtype)

    def in_order(starts: Array, ends: Array) -> Array:
        return pool(ar, gradients, merge.sources, starts, ends, scales=merge.scales, prepare=scaled)

    if not config.build.on_gpu:
        return lambda _, starts, ends: in_order(starts, ends)
    ids, widest = len(merge.sources), config.batch.layout.widest
    return gpu.with_long_runs(
        config.build, ar, in_order, merge.starts, ids, widest, merge.has_shrunk_blocks
    )


def _spans(config: Config, rule: RowRule, block: int) -> Iterator[tuple[RowRule, range]]:
    """Adjacent tables that take the same kernel upstream."""
    layout = config.batch.layout

    def rule_of(table: int) -> RowRule:
        if not (isinstance(rule, RowwiseAdagrad) and rule.takes_avx2_kernel):
            return rule
        is_plain = config.pooling != "none" and config.output_dtype == jnp.float32
        return dataclasses.replace(rule, avx2=is_plain and layout.features.count(table) <= 1)

    for variant, tables in itertools.groupby(layout.blocks[block], rule_of):
        yield variant, layout.rows_of(list(tables))


def _rounding(ar: Arithmetic, config: Config, key: Array | None, numbers: Array) -> Store:
    """With a key, half types round stochastically. A row's draws depend only on its number."""
    dtype, draws = config.row_dtype, itertools.count()

    def store(x: Array) -> Array:
        if key is None or dtype.itemsize > 2:
            return ar.store(x, dtype)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(key, next(draws)), numbers
        )
        bits = jax.vmap(lambda key: jax.random.bits(key, x.shape[1:], jnp.uint32))(keys)
        rounded = casts.round_stochastically(
            ar.double(x), dtype, bits.astype(jnp.float64) * 2.0**-32
        )
        return casts.narrow(rounded, dtype, ar.keeps_subnormals)

    return store
