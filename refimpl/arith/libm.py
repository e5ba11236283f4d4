"""The C library functions that upstream's CPU kernels call."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refimpl.arith import casts
from refimpl.arith.base import Arithmetic
from refimpl.arith.double import SCALARS
from refimpl.arith.fences import tie

_STEPS_PER_OCTAVE = 32
_STEPS_PER_E_FOLD = float.fromhex("0x1.71547652b82fep+0") * _STEPS_PER_OCTAVE
_OCTAVE = np.array([2.0 ** (step / _STEPS_PER_OCTAVE) for step in range(_STEPS_PER_OCTAVE)])
# glibc's cubic for 2**x, highest power first.
_CUBIC = (
    float.fromhex("0x1.c6af84b912394p-5"),
    float.fromhex("0x1.ebfce50fac4f3p-3"),
    float.fromhex("0x1.62e42ff0c52d6p-1"),
    1.0,
)


def power(ar: Arithmetic, base: Array, exponent: Array) -> Array:
    """`pow` in double precision, `powf` otherwise. On a CPU, XLA calls the C library's."""
    base, exponent = ar.double(base), ar.double(exponent)
    base, exponent = tie(base, exponent), tie(exponent, base)
    wide = lax.pow(base, exponent)
    if ar.dtype == jnp.float64:
        return ar.load(wide)
    single = lax.pow(base.astype(jnp.float32), exponent.astype(jnp.float32))
    if not ar.keeps_subnormals:
        return ar.load(single)
    # XLA runs powf with subnormals flushed.
    underflows = jnp.abs(single) < jnp.finfo(jnp.float32).tiny
    return ar.load(jnp.where(underflows, wide, single.astype(jnp.float64)))


def expf(x: Array) -> Array:
    """glibc's `expf`, with subnormal results flushed. XLA's `exp` is another function.

    Of all negative inputs, one (near -63) is off by a unit, far too small to move a counter.
    """
    steps = SCALARS.mul(jnp.clip(x.astype(jnp.float64), -110, 90), SCALARS.load(_STEPS_PER_E_FOLD))
    whole = lax.round(steps, lax.RoundingMethod.TO_NEAREST_EVEN)
    rest = (steps - whole) / _STEPS_PER_OCTAVE
    cubic = SCALARS.load(_CUBIC[0])
    for coefficient in _CUBIC[1:]:
        cubic = SCALARS.mul(cubic, rest) + coefficient
    octave, step = jnp.divmod(whole.astype(jnp.int64), _STEPS_PER_OCTAVE)
    scale = casts.to_bits(jnp.asarray(_OCTAVE)[step]) + (octave << 52)
    result = SCALARS.mul(cubic, casts.from_bits(scale, jnp.float64))
    return casts.narrow(result, jnp.float32, keep_subnormals=False)
