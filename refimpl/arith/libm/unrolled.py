"""Runs a tape's formula in doubles as one fused expression: on a GPU, a loop launches kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from refimpl.arith.backends.double import SCALARS


@dataclasses.dataclass(frozen=True, eq=False)
class _Computed:
    """The operators of `tape.Value`, applied at once."""

    array: Array

    def __neg__(self) -> "_Computed":
        return _Computed(-self.array)

    def __add__(self, other: "_Computed | float") -> "_Computed":
        return _Computed(SCALARS.add(self.array, _array(other)))

    def __sub__(self, other: "_Computed | float") -> "_Computed":
        return self + -other

    def __mul__(self, other: "_Computed | float") -> "_Computed":
        return _Computed(SCALARS.mul(self.array, _array(other)))

    def fma(self, *operands: "_Computed | float") -> "_Computed":
        return _Computed(SCALARS.fma(*map(_array, operands)))


def _array(x: _Computed | float) -> Array:
    return x.array if isinstance(x, _Computed) else jnp.asarray(x, jnp.float64)


def run_unrolled(steps: Callable[..., Sequence[Any]], operands: Sequence[Array]) -> list[Array]:
    """The same as `tape.run_taped(SCALARS, steps, operands)`."""
    return [result.array for result in steps(*map(_Computed, operands))]
