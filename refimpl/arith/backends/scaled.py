"""Double arithmetic with the exponent held apart, so that nothing under- or overflows."""

import jax.numpy as jnp
from jax import Array

from refimpl.arith.backends import error_free
from refimpl.arith.casts import from_bits, magnitude_bits, signed_zero, to_bits
from refimpl.arith.xla.fences import end_of_fusion, fence, fence_with

_FRACTION_BITS = 52
_HIDDEN_BIT = 1 << _FRACTION_BITS
_BIAS = 1023
_INFINITY = 2047 << _FRACTION_BITS
_EXPONENT_OF_ZERO = -10_000
# An addend this many binary places below another only breaks ties, however small it is.
_FAR = 110


def add(a: Array, b: Array) -> Array:
    """`a + b`, with subnormals."""
    (a, a_exponent), (b, b_exponent) = _unpack(a), _unpack(b)
    exponent = jnp.maximum(a_exponent, b_exponent)
    a, b = _scale(a, a_exponent - exponent), _scale(b, b_exponent - exponent)
    return _pack(*error_free.two_sum(a, b), exponent)


def mul(a: Array, b: Array) -> Array:
    """`a * b`, with subnormals."""
    (a, a_exponent), (b, b_exponent) = _unpack(a), _unpack(b)
    return _pack(*error_free.two_product(a, b), a_exponent + b_exponent)


def fma(a: Array, b: Array, c: Array, keep_subnormals: bool) -> Array:
    """`a * b + c`."""
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = _unpack(a), _unpack(b), _unpack(c)
    exponent = jnp.maximum(a_exponent + b_exponent, c_exponent - _FAR)
    result, error = error_free.fma(a, b, _scale(c, c_exponent - exponent))
    return _pack(result, error if keep_subnormals else None, exponent)


def div(a: Array, b: Array) -> Array:
    """`a / b`, with subnormals."""
    (a, a_exponent), (b, b_exponent) = _unpack(a), _unpack(b)
    quotient = fence(a / fence_with(b, a))
    product, error = error_free.two_product(quotient, b)
    return _pack(quotient, ((a - product) - error) * b, a_exponent - b_exponent)


def sqrt(a: Array) -> Array:
    """The square root, with subnormals."""
    a, exponent = _unpack(a)
    return _pack(jnp.sqrt(_scale(a, exponent & 1)), None, exponent >> 1)


def _unpack(x: Array) -> tuple[Array, Array]:
    """A significand in ±[1, 2) and an exponent. Zero, infinity and NaN stand for themselves."""
    magnitude = magnitude_bits(x)
    subnormal = magnitude < _HIDDEN_BIT
    normalised = jnp.where(subnormal, to_bits(magnitude.astype(jnp.float64)), magnitude)
    exponent = (normalised >> _FRACTION_BITS) - jnp.where(subnormal, _BIAS + 1074, _BIAS)
    one = to_bits(signed_zero(x)) | _BIAS << _FRACTION_BITS
    significand = from_bits(one | normalised & (_HIDDEN_BIT - 1), jnp.float64)
    regular = (magnitude > 0) & (magnitude < _INFINITY)
    return jnp.where(regular, significand, x), jnp.where(regular, exponent, _EXPONENT_OF_ZERO)


def _scale(x: Array, exponent: Array) -> Array:
    biased = jnp.maximum(exponent, -_FAR) + _BIAS
    return x * from_bits(biased << _FRACTION_BITS, jnp.float64)


def _pack(x: Array, error: Array | None, exponent: Array) -> Array:
    """`(x + error) * 2**exponent`, where `x` is rounded already. Without `error`, flush."""
    magnitude = magnitude_bits(x)
    biased = (magnitude >> _FRACTION_BITS) + exponent
    bits = jnp.where(biased < 2047, magnitude + (exponent << _FRACTION_BITS), _INFINITY)
    bits = jnp.where(biased > 0, bits, 0 if error is None else _subnormal(x, error, biased))
    regular = (magnitude > 0) & (magnitude < _INFINITY)
    packed = from_bits(bits | to_bits(signed_zero(x)), jnp.float64)
    return end_of_fusion(jnp.where(regular, packed, x))


def _subnormal(x: Array, error: Array, biased: Array) -> Array:
    significand = to_bits(x) & (_HIDDEN_BIT - 1) | _HIDDEN_BIT
    # Two more places hold the side on which the exact value lies.
    side = jnp.sign(jnp.where(x < 0, -error, error)).astype(jnp.int64)
    significand = (significand << 2) + side
    shift = jnp.clip(3 - biased, 3, 60)
    return (significand + (1 << shift - 1) - 1 + (significand >> shift & 1)) >> shift
