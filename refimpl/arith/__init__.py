"""Operations that round exactly once, whatever XLA does around them.

This package is the only code that knows XLA's rewrites. A kernel is written against
`Arithmetic` and started with `run`, which picks an implementation.
"""

from refimpl.arith.base import Arithmetic
from refimpl.arith.dispatch import Precision, run, witness_of
from refimpl.arith.double import SCALARS

__all__ = ["SCALARS", "Arithmetic", "Precision", "run", "witness_of"]
