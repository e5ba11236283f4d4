"""Sums across the lanes of a vector or a warp, which lie along axis 1."""

import math

import jax.numpy as jnp
from jax import Array

from refimpl.arith import Arithmetic
from refimpl.arith.xla.loops import in_order
from refimpl.builds import Build

PER_LOAD = 4
_AVX2_LANES = 8


def in_rounds(x: Array, *shape: int) -> Array:
    """Each row cut into rounds of this shape. Zeros fill the last."""
    size = math.prod(shape)
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)))
    return padded.reshape(len(x), padded.shape[1] // size, *shape)


def by_halves(ar: Arithmetic, lanes: Array) -> Array:
    """Add the second half to the first, down to one lane."""
    while lanes.shape[1] > 1:
        lanes = ar.add(*jnp.split(lanes, 2, axis=1))
    return lanes[:, 0]


def by_pairs(ar: Arithmetic, lanes: Array) -> Array:
    """Add neighbours, down to one lane."""
    while lanes.shape[1] > 1:
        lanes = ar.add(lanes[:, 0::2], lanes[:, 1::2])
    return lanes[:, 0]


def fused_products(ar: Arithmetic, x: Array, y: Array, start: Array | None = None) -> Array:
    """The sum of `x * y` over axis 1, from left to right, with an FMA for each term."""
    return in_order(ar, lambda total, pair: ar.fma(pair[0], pair[1], total), (x, y), start)


def warp_dot(build: Build, ar: Arithmetic, x: Array, y: Array, rounded: int = 1) -> Array:
    """Each row's dot product in FBGEMM's GPU kernels, where a lane takes four terms a round.

    The product numbered `rounded` starts their sum, and the other three join it by FMAs.
    """
    x, y = (in_rounds(rows, build.warp_size, PER_LOAD) for rows in (x, y))
    fours = ar.mul(x[..., rounded], y[..., rounded])
    for i in (1 - rounded, 2, 3):
        fours = ar.fma(x[..., i], y[..., i], fours)
    across_lanes = by_pairs if build.adds_adjacent_lanes_first else by_halves
    return across_lanes(ar, in_order(ar, ar.add, fours))


def sum_of_squares(build: Build, ar: Arithmetic, x: Array, reads_fp16: bool = False) -> Array:
    """Each row's sum in FBGEMM, as a column: by a warp, or on the CPU from left to right.

    There, upstream's compiler fused the loops that it could not vectorise: those that read fp16.
    """
    if build.on_gpu:
        return warp_dot(build, ar, x, x)[:, None]
    total = fused_products(ar, x, x) if reads_fp16 else in_order(ar, ar.add, ar.mul(x, x))
    return total[:, None]


def avx2_sum_of_squares(ar: Arithmetic, x: Array) -> Array:
    """The same in FBGEMM's src/SparseAdagrad.cc: in 8 lanes, then by adjacent pairs."""
    return by_pairs(ar, in_order(ar, ar.add, in_rounds(ar.mul(x, x), _AVX2_LANES)))[:, None]
