"""Where the arithmetic of PyTorch's `embedding_bag` on a GPU differs from the CPU's."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from refimpl import arith
from refimpl.arith import SCALARS, Arithmetic, Precision
from refimpl.arith.xla.loops import at, in_order, running_count
from refimpl.builds import Build
from refimpl.embedding import ids
from refimpl.embedding.pooling import SKIP, pool
from refimpl.optim._engine import warps
from refimpl.optim._engine.libraries import power

_IDS_PER_THREAD = 10
_WARPS_PER_ROW = 4


def pooled(
    ar: Arithmetic,
    weight: Array,
    picks: Array,
    bounds: Array,
    scales: Array | None,
    sizes: Array | None,
) -> Array:
    """The sums, or with `sizes` the means. Padding counts as a row of zeros."""

    def unless_padding(row: Array, position: Array) -> Array:
        return jnp.where(at(picks, position) == SKIP, 0, row)

    total = pool(ar, weight, picks, bounds[:-1], bounds[1:], scales=scales, prepare=unless_padding)
    if sizes is not None:
        total = ar.div(total, ar.load(sizes.astype(jnp.float64))[:, None])
    return ar.store(total, weight.dtype)


def row_gradients(
    precision: Precision,
    grad: Array,
    bag: Array,
    bounds: Array,
    scales: Array | None,
    sizes: Array | None,
    by_frequency: bool,
) -> Array:
    """For each run of sorted ids: partial sums of ten, and then the sum of those."""
    ar, lengths = precision.portable(), jnp.diff(bounds)
    if by_frequency:
        frequency = jnp.maximum(lengths[ids.segment_of_each(bounds, len(bag))], 1)
        share = ar.load(SCALARS.div(SCALARS.load(1.0), SCALARS.load(frequency)))
        scales = ar.store(share if scales is None else ar.mul(share, ar.load(scales)), ar.dtype)
    if sizes is not None:
        grad_terms = ar.div(ar.load(grad), ar.load(sizes.astype(jnp.float64))[:, None])
    terms = grad if sizes is None else ar.store(grad_terms, ar.dtype)

    first_parts = running_count(jnp.pad(-(-lengths // _IDS_PER_THREAD), (1, 0)))
    parts = jnp.arange(len(bag) // _IDS_PER_THREAD + len(lengths), dtype=jnp.int32)
    run = jnp.minimum(ids.segment_of_each(first_parts, len(parts)), len(lengths) - 1)
    starts = bounds[run] + (parts - first_parts[run]) * _IDS_PER_THREAD
    ends = jnp.minimum(starts + _IDS_PER_THREAD, bounds[run + 1])
    starts = jnp.minimum(starts, ends)

    def kernel(ar: Arithmetic, sums: Array, inputs: Any) -> Array:
        terms, bag, scales, starts, ends, parts, first_parts = inputs
        partial = ar.store(pool(ar, terms, bag, starts, ends, scales=scales), ar.dtype)
        return ar.store(pool(ar, partial, parts, first_parts[:-1], first_parts[1:]), sums.dtype)

    sums = jnp.zeros((len(lengths), grad.shape[1]), grad.dtype)
    inputs = terms, bag, scales, starts, ends, parts, first_parts
    return arith.run(kernel, precision, sums, inputs, opaque=arith.opaque_int(grad))


def dot(build: Build, ar: Arithmetic, x: Array, y: Array) -> Array:
    """Each row's dot product, by one warp."""
    a, b = (warps.in_rounds(ar.load(rows), build.warp_size) for rows in (x, y))
    if x.dtype.itemsize > 2:
        return warps.by_halves(ar, warps.fused_products(ar, a, b))
    # In C++, the product of two halves is a half.
    return warps.by_halves(ar, in_order(ar, ar.add, ar.load(ar.store(ar.mul(a, b), x.dtype))))


def row_norms(build: Build, ar: Arithmetic, rows: Array, p: float) -> Array:
    """The L1 or L2 norms behind `max_norm`, by one block. Even these roots come from `pow`."""
    x = warps.in_rounds(ar.load(rows), _WARPS_PER_ROW, build.warp_size)
    threads = in_order(ar, ar.add, ar.mul(x, x) if p == 2 else jnp.abs(x))
    total = warps.by_halves(ar, warps.by_halves(ar, threads.swapaxes(1, 2)))
    return power(build, ar, total, ar.load(1 / p))
