"""Adds up rows of a matrix in order: the core of every lookup and of every gradient."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from refimpl.arith import Arithmetic, casts
from refimpl.arith.xla.loops import at, over_segments

SKIP = -1


def pool(
    ar: Arithmetic,
    source: Array,
    picks: Array,
    starts: Array,
    ends: Array,
    *,
    scales: Array | None = None,
    fused: bool = True,
    may_skip: bool = False,
    prepare: Callable[[Array, Array], Array] = lambda row, position: row,
    rounds_to: np.dtype | None = None,
) -> Array:
    """For each segment of positions, the sum of `scales[position] * source[picks[position]]`.

    Args:
        fused: Whether a product goes into the sum without being rounded.
        may_skip: Whether `picks` holds any `SKIP`.
        prepare: Changes a stored row before it is used.
        rounds_to: A narrower dtype, to which each unfused product and each sum is rounded.
    """
    if not (len(picks) and len(source) and len(starts)):
        return ar.load(jnp.zeros((len(starts), source.shape[1]), jnp.float32))
    # XLA would drop the addition of a constant zero, and so keep a -0 or a subnormal.
    zero = ar.load(jnp.full(source.shape[1], jnp.minimum(starts[0], 0), jnp.float32))
    dtype, source = source.dtype, casts.packed(source)

    def rounded(x: Array) -> Array:
        return x if rounds_to is None else ar.load(ar.store(x, rounds_to))

    def add_row(total: Array, position: Array) -> Array:
        pick = at(picks, position)
        row = ar.load(prepare(casts.from_bits(at(source, pick), dtype), position))
        if scales is None:
            new = ar.add(total, row)
        else:
            scale = ar.load(at(scales, position))
            new = ar.fma(scale, row, total) if fused else ar.add(total, rounded(ar.mul(scale, row)))
        new = rounded(new)
        return jnp.where(pick == SKIP, total, new) if may_skip else new

    return over_segments(ar, add_row, zero, starts, ends)
