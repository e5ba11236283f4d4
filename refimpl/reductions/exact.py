"""The correctly rounded sum, from a fixed-point accumulator that covers the whole range."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refimpl.arith import Arithmetic, Precision, casts
from refimpl.reductions._engine.describe import Description, unit_roundoff
from refimpl.reductions._engine.problem import Problem
from refimpl.reductions._engine.terms import Terms
from refimpl.reductions.order import Order

_DIGIT = 32
_MASK = (1 << _DIGIT) - 1


@dataclasses.dataclass(frozen=True)
class Exact(Order):
    """The true sum, rounded once, whatever the order of the terms: the yardstick.

    It keeps subnormals and has no accumulator dtype. `sum` and the L1 norm are correctly
    rounded. The other functions go on from exact sums in doubles, which costs at most 1 ULP,
    or 4 ULP in f64.
    """

    def tree(self, terms: Terms) -> Terms:
        raise TypeError("the exact sum has no tree")

    def _describe(self, problem: Problem) -> Description:
        return Description(None, 0, unit_roundoff(problem.dtype))

    def _precision(self, problem: Problem) -> Precision:
        return Precision(np.dtype(np.float64), keep_subnormals=True)

    def _sum(self, x: Array, problem: Problem, power: int | None = None) -> Array:
        ar = self._precision(problem).portable()
        if power == 2:
            x = ar.mul(ar.load(x), ar.load(x))
        elif power == 1:
            x = casts.from_bits(casts.magnitude_bits(x), x.dtype)
        is_final = problem.function in ("sum", "norm1")
        return ar.load(_rounded_sum(x, problem.dtype if is_final else ar.dtype))

    def _squared_deviations(self, ar: Arithmetic, x: Array, problem: Problem) -> Array:
        deviations = ar.sub(ar.load(x), self._mean(ar, x, problem)[:, None])
        # What the rounding of the mean added to the squares.
        excess = ar.mul(self._sum(deviations, problem), self._mean(ar, deviations, problem))
        return ar.sub(self._sum(deviations, problem, power=2), excess)


def _rounded_sum(x: Array, dtype: np.dtype) -> Array:
    """Over axis 1."""
    info, bits = jnp.finfo(x.dtype), casts.to_bits(x).astype(jnp.int64)
    infinity = ((1 << info.nexp) - 1) << info.nmant
    magnitude, negative = casts.magnitude_bits(x).astype(jnp.int64), bits < 0

    digits = _digits(jnp.where(magnitude < infinity, magnitude, 0), negative, info)
    is_negative = _carried(digits)[-1] < 0
    unsigned = _nearest(_carried(jnp.where(is_negative, -digits, digits)), info, jnp.finfo(dtype))
    # A sum of zeros is -0 only if all of them are.
    is_negative |= negative.all(axis=1)
    width = 8 * dtype.itemsize
    signed = unsigned | is_negative.astype(jnp.int64) << width - 1
    total = casts.from_bits(signed.astype(f"int{width}"), dtype)

    special, is_nan = magnitude >= infinity, magnitude > infinity
    up, down = ((is_nan | special & side).any(axis=1) for side in (~negative, negative))
    overflow = jnp.where(up & down, jnp.nan, jnp.where(up, jnp.inf, -jnp.inf)).astype(dtype)
    return casts.select_bits(up | down, overflow, total)


def _digits(magnitude: Array, negative: Array, info: jnp.finfo) -> Array:
    """The sum in units of the smallest subnormal, lowest digit first, before any carry."""
    shift = jnp.maximum(magnitude >> info.nmant, 1) - 1
    significand = magnitude - (shift << info.nmant)
    place, offset = (shift // _DIGIT).astype(jnp.int32), shift % _DIGIT
    upper = significand >> _DIGIT - offset
    pieces = [significand << offset & _MASK, upper & _MASK, upper >> _DIGIT]

    rows, _, columns = magnitude.shape
    count = ((1 << info.nexp) + info.nmant) // _DIGIT + 3
    digits = jnp.zeros((count, rows, columns), jnp.int64)
    row, column = (lax.broadcasted_iota(jnp.int32, place.shape, axis) for axis in (0, 2))
    # Integers add up to the same in any order.
    for above, piece in enumerate(pieces[: math.ceil(info.nmant / _DIGIT) + 1]):
        digits = digits.at[place + above, row, column].add(jnp.where(negative, -piece, piece))
    return digits


def _carried(digits: Array) -> Array:
    """Digits in `[0, 2**32)`, and then what is carried out: -1 for a negative number."""

    def step(carry: Array, digit: Array) -> tuple[Array, Array]:
        return carry + digit >> _DIGIT, carry + digit & _MASK

    carry, digits = lax.scan(step, jnp.zeros_like(digits[0]), digits)
    return jnp.concatenate([digits, carry[None]])


def _nearest(digits: Array, source: jnp.finfo, target: jnp.finfo) -> Array:
    """The bits of the nearest float, ties to even."""
    lowest = _DIGIT * jnp.arange(len(digits), dtype=jnp.int64)[:, None, None]
    width = jnp.where(digits > 0, lowest + 64 - lax.clz(digits), -(1 << 20)).max(axis=0)
    floor = (target.minexp - target.nmant) - (source.minexp - source.nmant)
    last = jnp.maximum(width - 1 - target.nmant, floor)

    # The significand with one more bit, and whether anything lies below that.
    down, up = jnp.clip(last - 1 - lowest, 0, 63), jnp.clip(lowest - last + 1, 0, 63)
    kept = (digits >> down << up).sum(axis=0)
    inexact = (digits >> down << down != digits).any(axis=0)
    significand = (kept >> 1) + (kept & (inexact | kept >> 1) & 1)
    largest = (1 << target.nexp) - 1
    exponent = jnp.minimum(last - floor, largest - 2)
    bits = jnp.minimum((exponent << target.nmant) + significand, largest << target.nmant)
    return jnp.where(last - floor > exponent, largest << target.nmant, bits)
