"""Operations that round exactly once, whatever XLA does around them.

This package is the only code that knows XLA's rewrites. A kernel is written against
`Arithmetic` and started with `run`, which picks an implementation. All use of doubles must
lie inside a function marked `kernel`, or a TPU would approximate them.
"""

from refimpl.arith.backends.double import SCALARS
from refimpl.arith.base import Arithmetic
from refimpl.arith.dispatch import Precision, opaque_int, run
from refimpl.arith.xla.boundary import Double, kernel

witness_of = opaque_int

__all__ = [
    "SCALARS",
    "Arithmetic",
    "Double",
    "Precision",
    "kernel",
    "opaque_int",
    "run",
    "witness_of",
]
