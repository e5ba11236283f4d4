"""FBGEMM's fused backward pass: merge each row's gradients, and update it in place."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from refimpl import arith
from refimpl.arith import SCALARS, Arithmetic, casts
from refimpl.arith.fences import after
from refimpl.embedding import table_inputs
from refimpl.embedding.duplicates import UNUSED, find_runs
from refimpl.embedding.pooling import pool
from refimpl.embedding.table_config import Config, TableState, bag_sizes
from refimpl.optim.rows import RowRule, Store
from refimpl.optim.rowwise import RowwiseAdagrad
from refimpl.optim.rule import Doubles, Slots

# Rows are updated a chunk at a time. On a CPU it stays in the cache.
_LARGEST_CHUNK, _SERIAL_CHUNK_ELEMENTS = 16384, 1 << 19


class _Work(NamedTuple):
    """Runs of equal rows. `sources` and `scales` are in the runs' order."""

    rows: Array
    starts: Array
    sources: Array
    scales: Array | None
    gradient: Array
    scalars: Doubles
    key: Array | None


@functools.partial(jax.jit, static_argnums=0)
def step(
    config: Config,
    state: TableState,
    grad_out: Array,
    indices: Array,
    offsets: Array,
    scales: Array | None,
    hyper: Doubles,
    key: Array | None,
    iteration: Array | None,
) -> TableState:
    """The state after one step. Needs `jax.enable_x64`."""
    lookups = table_inputs.resolve(config.batch, config.bounds_check, indices, offsets)
    iteration = optax.safe_increment(state.iter) if iteration is None else iteration
    iteration = jnp.where(lookups.is_refused, state.iter, iteration)
    scalars = config.rule.scalars(
        hyper | config.rule.shared(list(state.slots)), iteration, state.iter
    )
    shared = config.rule.update_shared(state.shared, scalars)
    shared = jax.tree.map(functools.partial(jnp.where, lookups.is_refused), state.shared, shared)
    count = jnp.where(lookups.is_refused, state.count, optax.safe_increment(state.count))
    state = dataclasses.replace(state, count=count, iter=iteration, shared=shared)
    if not (len(indices) and grad_out.size):
        return state

    gradients, sources = config.gradient_rows(grad_out, lookups)
    if config.pooling == "mean":
        share = SCALARS.div(SCALARS.load(1.0), bag_sizes(lookups))
        share = share if scales is None else SCALARS.mul(share, casts.widen(scales, True))
        scales = casts.narrow(share, config.precision.dtype, keep_subnormals=True)
    spare = min(len(indices), _LARGEST_CHUNK)
    if scales is None:
        runs = find_runs(lookups.rows, spare, labels=jnp.maximum(sources, 0))
        sources = runs.order
    else:
        runs = find_runs(lookups.rows, spare)
        sources, scales = sources[runs.order], scales[runs.order]

    weights, slots = list(state.weights), list(state.slots)
    for block, gradient in gradients.items():
        weights[block], slots[block] = arith.run(
            functools.partial(_update_block, config, block),
            config.precision,
            (weights[block], slots[block]),
            _Work(runs.ids, runs.starts, sources, scales, gradient, scalars | shared, key),
            witness=arith.witness_of(weights[block]),
        )
    return dataclasses.replace(state, weights=tuple(weights), slots=tuple(slots))


def _update_block(
    config: Config, block: int, ar: Arithmetic, stored: tuple[Array, Slots], work: _Work
) -> tuple[Array, Slots]:
    layout = config.batch.layout
    origin = layout.rows_of(layout.blocks[block]).start
    size = min(len(work.sources), len(stored[0]), _LARGEST_CHUNK)
    if ar.is_serial:
        size = min(size, max(_SERIAL_CHUNK_ELEMENTS // stored[0].shape[1], 1))

    def update_chunk(rule: RowRule, first: Array, end: Array, chunk: Array, stored: Any) -> Any:
        first = first + chunk * size
        bounds = lax.dynamic_slice_in_dim(work.starts, first, size + 1)
        is_ours = first + jnp.arange(size, dtype=jnp.int32) < end
        numbers = lax.dynamic_slice_in_dim(work.rows, first, size)
        rows = jnp.where(is_ours, numbers - origin, UNUSED)
        starts, ends = bounds[:-1], jnp.where(is_ours, bounds[1:], bounds[:-1])
        g = pool(ar, work.gradient, work.sources, starts, ends, scales=work.scales)

        weights, slots = jax.tree.map(
            lambda x: x.at[rows].get(mode="clip").reshape(size, -1), stored
        )
        store = _rounding(ar, config, work.key, numbers)
        new = rule.update_rows(ar, config.as_cached(weights), g, slots, work.scalars, store)

        def put(rows: Array, whole: Array, part: Array) -> Array:
            if part.dtype != whole.dtype:
                part = casts.narrow(casts.widen(part, True), whole.dtype, keep_subnormals=True)
            return whole.at[rows].set(part.reshape(size, *whole.shape[1:]), mode="drop")

        table = put(rows, stored[0], new[0])
        return table, jax.tree.map(functools.partial(put, after(rows, table)), stored[1], new[1])

    for rule, span in _spans(config, block):
        first, end = jnp.searchsorted(work.rows, jnp.array([span.start, span.stop], jnp.int32))
        body = functools.partial(update_chunk, rule, first, end)
        stored = lax.fori_loop(jnp.int32(0), (end - first + size - 1) // size, body, stored)
    return stored


def _spans(config: Config, block: int) -> Iterator[tuple[RowRule, range]]:
    """Adjacent tables that take the same kernel upstream."""
    layout, rule = config.batch.layout, config.rule

    def rule_of(table: int) -> RowRule:
        if not (isinstance(rule, RowwiseAdagrad) and rule.decay_mode == "none"):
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
