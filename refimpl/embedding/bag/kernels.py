"""The arithmetic of PyTorch's `embedding_bag`. What a GPU does otherwise is in `gpu`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from refimpl import arith
from refimpl.arith import SCALARS, Arithmetic, Precision, casts
from refimpl.arith.xla.loops import at, over_segments, running_count
from refimpl.builds import Build
from refimpl.embedding import ids
from refimpl.embedding.bag import gpu
from refimpl.embedding.bag.dot import dot
from refimpl.embedding.duplicates import UNUSED, Runs, find_runs
from refimpl.embedding.pooling import SKIP, pool


class Options(NamedTuple):
    mode: str
    precision: Precision
    renorm: tuple[float, float] | None
    padding_idx: int | None
    scale_by_frequency: bool
    sparse: bool
    unstable_sort: bool
    may_be_padded: bool
    build: Build


class Bags(NamedTuple):
    """Ids with valid offsets, which include the end of the last bag. Ids past it are `SKIP`."""

    ids: Array
    bounds: Array
    scales: Array | None

    def picks(self, padding_idx: int | None) -> Array:
        """The ids, with `SKIP` for padding too."""
        return (
            self.ids if padding_idx is None else jnp.where(self.ids == padding_idx, SKIP, self.ids)
        )

    def sizes(self, padding_idx: int | None) -> Array:
        """The ids in each bag, but at least 1."""
        bounds = self.bounds
        if padding_idx is not None:
            bounds = running_count(jnp.pad(self.ids != padding_idx, (1, 0)))[bounds]
        return jnp.maximum(jnp.diff(bounds), 1)


@arith.kernel(0)
def forward(
    options: Options, weight: Array, bags: Bags, is_bad: Array
) -> tuple[Array, Array | None]:
    """The result and, in max mode, the position that each of its elements came from."""
    shape, padded = (len(bags.bounds) - 1, weight.shape[1]), options.padding_idx is not None
    out = jnp.zeros(shape, weight.dtype)
    winners = jnp.full(shape, SKIP, jnp.int32) if options.mode == "max" else None
    if not (out.size and len(bags.ids)):
        return ids.poisoned(is_bad, out), winners
    # Without padding, FBGEMM's kernel does the work.
    by_fbgemm = not padded and weight.dtype != jnp.float64

    def kernel(ar: Arithmetic, _: Any, inputs: Any) -> tuple[Array, Array | None]:
        weight, picks, bounds, scales, sizes = inputs
        if options.mode == "max":
            largest, winners = _maximum(ar, weight, picks, bounds)
            return ar.store(largest, weight.dtype), winners
        if options.build.on_gpu:
            divisors = sizes if options.mode == "mean" else None
            return gpu.pooled(ar, weight, picks, bounds, scales, divisors), None
        total = pool(
            ar,
            weight,
            picks,
            bounds[:-1],
            bounds[1:],
            scales=scales,
            fused=by_fbgemm,
            may_skip=padded,
        )
        if by_fbgemm and weight.dtype == jnp.bfloat16:
            out = _bfloat16_ties_away(ar.store(total, jnp.float32))
        else:
            out = ar.store(total, weight.dtype)
        if options.mode == "mean":
            size = ar.store(ar.load(sizes.astype(jnp.float64)), weight.dtype)
            out = ar.store(ar.div(ar.load(out), ar.load(size)[:, None]), weight.dtype)
        return out, None

    padding = options.padding_idx
    inputs = weight, bags.picks(padding), bags.bounds, bags.scales, bags.sizes(padding)
    opaque = arith.opaque_int(weight)
    out, winners = arith.run(kernel, options.precision, (out, winners), inputs, opaque=opaque)
    return ids.poisoned(is_bad, out), winners


@jax.jit
def plan_merge(picks: Array, bounds: Array, order: Array) -> tuple[Runs, Array]:
    """Sort the ids stably, starting from `order`. Also gives the bag of each, in the new order."""
    runs = find_runs(jnp.where(picks == SKIP, UNUSED, picks)[order])
    positions = order[runs.order]
    return runs._replace(order=positions), ids.segment_of_each(bounds, len(picks))[positions]


@arith.kernel(0)
def weight_gradient(
    options: Options,
    weight: Array,
    bags: Bags,
    merge: tuple[Runs, Array],
    winners: Array | None,
    grad: Array,
) -> Array:
    """Each row adds up its gradients in the order of `merge`: on the CPU, in the storage dtype."""
    runs, bag = merge
    positions = runs.order
    # There are no more distinct ids than rows.
    rows = runs.ids[: len(weight)]
    bounds = runs.starts[: len(rows) + 1]
    if options.build.on_gpu and winners is None and not options.sparse:
        scales = None if bags.scales is None else bags.scales[positions]
        sizes = bags.sizes(options.padding_idx) if options.mode == "mean" else None
        sums = gpu.row_gradients(
            options.precision, grad, bag, bounds, scales, sizes, options.scale_by_frequency
        )
        return _placed(sums, rows, weight)
    scales = _gradient_scales(options, bags, positions, bag, runs.starts, weight.dtype)

    def kernel(ar: Arithmetic, _: Array, inputs: Any) -> Array:
        grad, bag, bounds, scales, winners, positions = inputs

        def where_it_won(row: Array, nth: Array) -> Array:
            if winners is None:
                return row
            return jnp.where(at(winners, at(bag, nth)) == at(positions, nth), row, 0)

        fused = grad.dtype.itemsize > 2 and not options.sparse
        total = pool(
            ar, grad, bag, bounds[:-1], bounds[1:], scales=scales, fused=fused,
            prepare=where_it_won, rounds_to=grad.dtype if grad.dtype.itemsize == 2 else None,
        )  # fmt: skip
        return ar.store(total, grad.dtype)

    sums = arith.run(
        kernel,
        options.precision,
        jnp.zeros((len(rows), weight.shape[1]), weight.dtype),
        (grad, bag, bounds, scales, winners, positions),
        opaque=arith.opaque_int(weight),
    )
    return _placed(sums, rows, weight)


def _placed(sums: Array, rows: Array, like: Array) -> Array:
    """As bits, which XLA:CPU scatters without converting the whole array."""
    bits = jnp.zeros_like(casts.to_bits(like)).at[rows].set(casts.to_bits(sums), mode="drop")
    return casts.from_bits(bits, like.dtype)


@arith.kernel(0)
def scale_gradient(options: Options, weight: Array, bags: Bags, grad: Array) -> Array | None:
    """The gradient of the per-sample weights: a dot product for each id."""
    if bags.scales is None:
        return None
    ar, picks = options.precision.portable(), bags.picks(options.padding_idx)
    bag = ids.segment_of_each(bags.bounds, len(picks))
    if options.build.on_gpu:
        products = gpu.dot(options.build, ar, grad[bag], weight[picks])
    else:
        products = dot(ar, grad, weight, bag, picks)
    return ar.store(jnp.where(picks == SKIP, 0, products), weight.dtype)


def _maximum(ar: Arithmetic, weight: Array, picks: Array, bounds: Array) -> tuple[Array, Array]:
    """Of equal values, and against a NaN, the earlier row wins."""

    zeros = ar.load(jnp.zeros(weight.shape[1], jnp.float32))

    # The values' bits and their positions share an array: XLA would copy two at every iteration.
    def pack(largest: Array, winners: Array) -> Array:
        bits = casts.to_bits(largest)
        return jnp.stack([bits, winners.astype(bits.dtype)])

    def challenge(best: Array, position: Array) -> Array:
        pick = at(picks, position)
        row = ar.copy(ar.load(at(weight, pick)))
        is_larger = ar.less(casts.from_bits(best[0], zeros.dtype), row)
        wins = (pick != SKIP) & ((best[1] == SKIP) | is_larger)
        return jnp.where(wins, pack(row, jnp.full(len(row), position)), best)

    nothing = pack(zeros, jnp.full(len(zeros), SKIP))
    best = over_segments(ar, challenge, nothing, bounds[:-1], bounds[1:])
    return casts.from_bits(best[:, 0], zeros.dtype), best[:, 1].astype(jnp.int32)


def _bfloat16_ties_away(x: Array) -> Array:
    rounded = ((casts.to_bits(x) + 0x8000) >> 16).astype(jnp.int16)
    return casts.from_bits(jnp.where(jnp.isnan(x), 0x7FC0, rounded), jnp.bfloat16)


def _gradient_scales(
    options: Options, bags: Bags, positions: Array, bag: Array, starts: Array, dtype: jnp.dtype
) -> Array | None:
    """The factor of each id's gradient, in sorted order: formed in double, then rounded."""
    given = None if bags.scales is None else bags.scales[positions]
    if options.mode != "mean" and not options.scale_by_frequency:
        return given
    d, keep = SCALARS, options.precision.keep_subnormals
    scales = jnp.ones(len(positions), jnp.float64) if given is None else casts.widen(given, keep)
    if options.scale_by_frequency:
        frequency = jnp.diff(starts)[ids.segment_of_each(starts, len(positions))]
        scales = d.div(scales, d.load(jnp.maximum(frequency, 1)))
    if options.mode == "mean":
        sizes = d.load(bags.sizes(options.padding_idx)[bag])
        scales = d.div(scales, casts.round_to(sizes, dtype, keep) if options.sparse else sizes)
    if dtype.itemsize == 2:  # C++ converts a double to a half through a float.
        scales = casts.round_to(scales, jnp.float32, keep)
    return casts.narrow(scales, dtype, keep)
