"""IEEE 754 arithmetic on bit patterns, in integers alone, rounding to nearest even.

A pattern is unsigned, in a word of 64 bits for doubles and of 32 for the narrower formats.
Subnormals are kept. With `flush`, a result that rounds below the normal range is zero.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_EXPONENT_OF_ZERO = -10_000
_DIGITS_PER_ITERATION = 4


class Format(NamedTuple):
    """A binary floating-point format."""

    nexp: int
    nmant: int

    @classmethod
    def of(cls, dtype: DTypeLike) -> "Format":
        info = jnp.finfo(dtype)
        return cls(info.nexp, info.nmant)

    @property
    def word(self) -> Any:
        return np.uint64 if self.nexp + self.nmant >= 32 else np.uint32

    @property
    def bias(self) -> int:
        return (1 << self.nexp - 1) - 1

    @property
    def sign(self) -> Any:
        return self.word(1 << self.nexp + self.nmant)

    @property
    def infinity(self) -> Any:
        return self.word(2 * self.bias + 1 << self.nmant)

    @property
    def nan(self) -> Any:
        return self.infinity | self.word(1 << self.nmant - 1)

    @property
    def one(self) -> Any:
        return self.word(self.bias << self.nmant)


class _Number(NamedTuple):
    """`significand * 2**exponent`, with the binary point two places from the word's top."""

    negative: Array
    exponent: Array
    significand: Array
    is_zero: Array
    is_infinite: Array
    is_nan: Array


def _traced_once(*static: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    return functools.partial(jax.jit, static_argnames=("f", *static))


def negate(f: Format, a: Array) -> Array:
    return a ^ f.sign


def magnitude(f: Format, a: Array) -> Array:
    return a & ~f.sign


def is_nan(f: Format, a: Array) -> Array:
    return magnitude(f, a) > f.infinity


def is_finite(f: Format, a: Array) -> Array:
    return magnitude(f, a) < f.infinity


def sign(f: Format, a: Array) -> Array:
    return jnp.where((magnitude(f, a) == 0) | is_nan(f, a), a, a & f.sign | f.one)


def rank(f: Format, a: Array) -> Array:
    """Unsigned integers in the order of the numbers, with -0 just below 0."""
    return jnp.where(a >= f.sign, f.sign - 1 - magnitude(f, a), a | f.sign)


def from_rank(f: Format, a: Array) -> Array:
    return jnp.where(a >= f.sign, magnitude(f, a), f.sign - 1 - a | f.sign)


@_traced_once()
def equal(f: Format, a: Array, b: Array) -> Array:
    return (a == b) & ~is_nan(f, a) | (magnitude(f, a | b) == 0)


@_traced_once()
def less(f: Format, a: Array, b: Array) -> Array:
    differ = ~(is_nan(f, a) | is_nan(f, b)) & (magnitude(f, a | b) != 0)
    return differ & (rank(f, a) < rank(f, b))


@_traced_once()
def maximum(f: Format, a: Array, b: Array) -> Array:
    return jnp.where(is_nan(f, a) | ~is_nan(f, b) & (rank(f, a) > rank(f, b)), a, b)


@_traced_once()
def add(f: Format, a: Array, b: Array) -> Array:
    in_order = magnitude(f, a) >= magnitude(f, b)
    a, b = jnp.where(in_order, a, b), jnp.where(in_order, b, a)
    x, y = _fields(f, a), _fields(f, b)
    opposed = x.negative ^ y.negative
    aligned = _shift_sticky(y.significand, x.exponent - y.exponent)
    total = jnp.where(opposed, x.significand - aligned, x.significand + aligned)
    result = _round(f, x.exponent, total)
    negative = x.negative & ~(opposed & (total == 0))
    return _finish(f, negative, result, x.is_infinite, x.is_nan | y.is_infinite & opposed)


@_traced_once()
def mul(f: Format, a: Array, b: Array) -> Array:
    x, y = _unpack(f, a), _unpack(f, b)
    high, low = _product(x.significand, y.significand)
    result = _round(f, x.exponent + y.exponent + 2, high | (low != 0))
    return _finish(f, x.negative ^ y.negative, result, *_special_product(x, y))


@_traced_once("flush")
def fma(f: Format, a: Array, b: Array, c: Array, flush: bool = False) -> Array:
    x, y, z = _unpack(f, a), _unpack(f, b), _unpack(f, c)
    width, negative = _width(a), x.negative ^ y.negative
    opposed = negative ^ z.negative
    product, addend = _product(x.significand, y.significand), (z.significand >> 1, f.word(0))
    lead = x.exponent + y.exponent + 1 - z.exponent
    exponent = z.exponent + 1 + jnp.maximum(lead, 0)

    fixed = _choose(lead >= 0, product, addend)
    moved = _shift_pair_sticky(_choose(lead >= 0, addend, product), jnp.abs(lead))
    total = _add_pairs(fixed, _choose(opposed, _negate_pair(moved), moved))
    borrowed = total[0] >> width - 1 != 0
    high, low = _choose(borrowed, _negate_pair(total), total)

    exponent = jnp.where(high == 0, exponent - width, exponent)
    high, low = _choose(high == 0, (low, f.word(0)), (high, low))
    shift = lax.clz(high | 1)
    leading = high << shift | low >> 1 >> width - 1 - shift | (low << shift != 0)
    result = _round(f, exponent - shift.astype(jnp.int32), leading, flush)

    is_infinite, invalid = _special_product(x, y)
    of_sum = jnp.where(lead >= 0, negative, z.negative) ^ borrowed
    of_sum = jnp.where(high == 0, negative & z.negative, of_sum)
    negative = jnp.where(is_infinite, negative, jnp.where(z.is_infinite, z.negative, of_sum))
    invalid |= z.is_nan | is_infinite & z.is_infinite & opposed
    return _finish(f, negative, result, is_infinite | z.is_infinite, invalid)


@_traced_once("flush")
def div(f: Format, a: Array, b: Array, flush: bool = False) -> Array:
    x, y, digits = _unpack(f, a), _unpack(f, b), _digits(f)

    def next_digit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        quotient, rest = state
        fits = rest >= y.significand
        return (quotient << 1 | fits, jnp.where(fits, rest - y.significand, rest) << 1), None

    zero = a & b & 0
    start = zero, zero | x.significand
    (quotient, rest), _ = lax.scan(next_digit, start, length=digits, unroll=_DIGITS_PER_ITERATION)
    exponent = x.exponent - y.exponent + _width(a) - 1 - digits
    result = jnp.where(y.is_infinite, 0, _round(f, exponent, quotient | (rest != 0), flush))
    invalid = x.is_nan | y.is_nan | x.is_zero & y.is_zero | x.is_infinite & y.is_infinite
    return _finish(f, x.negative ^ y.negative, result, x.is_infinite | y.is_zero, invalid)


@_traced_once()
def sqrt(f: Format, a: Array) -> Array:
    x, digits = _unpack(f, a), _digits(f)
    spare = _width(a) - 1 - digits

    def next_digit(state: Any, _: None) -> tuple[Any, None]:
        root, rest, bit = state
        growth = 2 * root + bit
        fits = rest >= growth
        rest = jnp.where(fits, rest - growth, rest) << 1
        return (jnp.where(fits, root | bit, root), rest, bit >> 1), None

    radicand = x.significand >> spare << (x.exponent & 1).astype(f.word)
    start = a & 0, radicand, jnp.asarray(f.word(1 << digits - 1))
    (root, rest, _), _ = lax.scan(next_digit, start, length=digits, unroll=_DIGITS_PER_ITERATION)
    result = _round(f, (x.exponent >> 1) + spare, root | (rest != 0))
    return _finish(f, x.negative, result, x.is_infinite, x.is_nan | x.negative & ~x.is_zero)


@_traced_once()
def fmod(f: Format, a: Array, b: Array) -> Array:
    x, y = _unpack(f, a), _unpack(f, b)
    invalid = x.is_nan | y.is_nan | x.is_infinite | y.is_zero

    def reduced(rest: Array) -> Array:
        return jnp.where(rest >= y.significand, rest - y.significand, rest)

    def next_digit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, places = state
        return jnp.where(places > 0, reduced(rest << 1), rest), places - 1

    start = reduced(x.significand), jnp.where(invalid, 0, x.exponent - y.exponent)
    rest, _ = lax.while_loop(lambda state: (state[1] > 0).any(), next_digit, start)
    result = jnp.where(x.exponent < y.exponent, magnitude(f, a), _round(f, y.exponent, rest))
    return _finish(f, x.negative, result, False, invalid)


@_traced_once("mode")
def to_whole(f: Format, a: Array, mode: str) -> Array:
    """A whole number: `"down"`, `"up"`, or the nearest with ties `"even"` or `"away"`."""
    size, negative = magnitude(f, a), a >= f.sign
    places = f.bias + f.nmant - (size >> f.nmant).astype(jnp.int32)
    below_one = size < f.one
    unit = jnp.where(below_one, f.one, 1 << jnp.clip(places, 0, f.nmant).astype(f.word))
    whole = jnp.where(below_one, 0, size & ~(unit - 1))
    rest, half = size - whole, jnp.where(below_one, f.one - f.word(1 << f.nmant), unit >> 1)
    away = {
        "down": negative,
        "up": ~negative,
        "even": rest + (whole & unit != 0) > half,
        "away": rest >= half,
    }[mode]
    return a & f.sign | jnp.where(away & (rest != 0), whole + unit, whole)


@_traced_once("target")
def convert(f: Format, a: Array, target: Format) -> Array:
    x = _unpack(f, a)
    significand = x.significand
    if target.word is np.uint64 and f.word is np.uint32:
        significand = significand.astype(np.uint64) << 32
    result = _round(target, x.exponent, significand)
    return _finish(target, x.negative, result, x.is_infinite, x.is_nan)


@_traced_once("target")
def reduce_precision(f: Format, a: Array, target: Format) -> Array:
    """XLA's: round to the target's digits, then leave its normal range for zero or infinity."""
    size, dropped = magnitude(f, a), f.nmant - target.nmant
    if dropped > 0:
        size = size + f.word((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped << dropped
    if target.nexp < f.nexp:
        size = jnp.where(size >> f.nmant > f.bias + target.bias, f.infinity, size)
        size = jnp.where(size >> f.nmant <= f.bias - target.bias, 0, size)
    return jnp.where(is_nan(f, a), a, a & f.sign | size)


@_traced_once()
def from_integer(f: Format, n: Array) -> Array:
    bits = n.astype(np.uint64)
    result = _round(f, jnp.int32(62), jnp.where(n < 0, -bits, bits))
    return _finish(f, n < 0, result, False, False)


@_traced_once("dtype")
def to_integer(f: Format, a: Array, dtype: np.dtype) -> Array:
    """Towards zero and saturating, with 0 for NaN, as in XLA."""
    x, info = _fields(f, a), np.iinfo(dtype)
    leading = x.significand.astype(np.uint64) << 65 - _width(a)
    size = leading >> jnp.clip(63 - x.exponent, 0, 63).astype(np.uint64)
    limit = jnp.where(x.negative, np.uint64(-info.min), np.uint64(info.max))
    size = jnp.where((x.exponent > 63) | x.is_infinite, limit, jnp.minimum(size, limit))
    size = jnp.where((x.exponent < 0) | x.is_nan, 0, size)
    return jnp.where(x.negative, -size, size).astype(dtype)


def _width(word: Array) -> int:
    return 8 * word.dtype.itemsize


def _digits(f: Format) -> int:
    """Enough digits of a quotient or a root to round it, in whole iterations of the loop."""
    return -(-(f.nmant + 4) // _DIGITS_PER_ITERATION) * _DIGITS_PER_ITERATION


def _fields(f: Format, a: Array) -> _Number:
    size = magnitude(f, a)
    biased = jnp.maximum(size >> f.nmant, 1)
    significand = size - (biased - 1 << f.nmant) << _width(a) - 2 - f.nmant
    exponent = biased.astype(jnp.int32) - f.bias
    return _Number(a >= f.sign, exponent, significand, size == 0, size == f.infinity, is_nan(f, a))


def _unpack(f: Format, a: Array) -> _Number:
    """With a significand in [1, 2), unless it is zero."""
    x = _fields(f, a)
    shift = lax.clz(x.significand) - 1
    exponent = jnp.where(x.is_zero, _EXPONENT_OF_ZERO, x.exponent - shift.astype(jnp.int32))
    return x._replace(exponent=exponent, significand=x.significand << shift)


def _round(f: Format, exponent: Array, significand: Array, flush: bool = False) -> Array:
    """The nearest magnitude. The significand's last bit stands for all that follow it."""
    shift = lax.clz(significand | 1)
    biased = exponent + (f.bias + 1) - shift.astype(jnp.int32)
    leading, dropped = significand << shift, _width(significand) - 1 - f.nmant
    if not flush:
        leading = _shift_sticky(leading, jnp.maximum(1 - biased, 0))
    kept, half = leading >> dropped, significand.dtype.type(1 << dropped - 1)
    kept += (leading & 2 * half - 1) + (kept & 1) > half
    # The leading bit adds one to the exponent, and so does a carry out of the rounding.
    field = jnp.clip(biased, 0 if flush else 1, 2 * f.bias + 1).astype(f.word) - 1
    size = jnp.minimum((field << f.nmant) + kept.astype(f.word), f.infinity)
    vanishes = significand == 0
    if flush:
        vanishes |= (biased < 0) | (size >> f.nmant == 0)
    return jnp.where(vanishes, 0, size)


def _finish(f: Format, negative: Array, size: Array, is_infinite: Any, invalid: Any) -> Array:
    size = jnp.where(is_infinite, f.infinity, size)
    return jnp.where(invalid, f.nan, jnp.where(negative, size | f.sign, size))


def _special_product(x: _Number, y: _Number) -> tuple[Array, Array]:
    is_infinite = x.is_infinite | y.is_infinite
    return is_infinite, x.is_nan | y.is_nan | is_infinite & (x.is_zero | y.is_zero)


def _shift_sticky(word: Array, places: Array) -> Array:
    """Shift right, and set the last bit if any that is set falls off."""
    places = jnp.minimum(places, _width(word) - 1).astype(word.dtype)
    return word >> places | (word >> places << places != word)


_Pair = tuple[Array, Array]
"""The high and the low word of an integer."""


def _product(a: Array, b: Array) -> _Pair:
    """Of two words whose top bits are clear."""
    half = _width(a) // 2
    mask = (1 << half) - 1
    (a_high, a_low), (b_high, b_low) = (a >> half, a & mask), (b >> half, b & mask)
    lowest = a_low * b_low
    middle = a_high * b_low + a_low * b_high + (lowest >> half)
    return a_high * b_high + (middle >> half), middle << half | lowest & mask


def _choose(condition: Array, a: _Pair, b: _Pair) -> _Pair:
    return jnp.where(condition, a[0], b[0]), jnp.where(condition, a[1], b[1])


def _add_pairs(a: _Pair, b: _Pair) -> _Pair:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < a[1]), low


def _negate_pair(a: _Pair) -> _Pair:
    return ~a[0] + (a[1] == 0), -a[1]


def _shift_pair_sticky(a: _Pair, places: Array) -> _Pair:
    width = _width(a[0])
    is_far = places >= width
    high, low = _choose(is_far, (a[0] & 0, a[0] | (a[1] != 0)), a)
    places = jnp.minimum(jnp.where(is_far, places - width, places), width - 1).astype(low.dtype)
    return high >> places, high << 1 << width - 1 - places | _shift_sticky(low, places)
