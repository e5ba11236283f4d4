"""Arithmetic in bf16 and fp16, and in f32 with its subnormals."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from refimpl.arith import casts
from refimpl.arith.backends.error_free import sum_to_odd
from refimpl.arith.base import Arithmetic
from refimpl.arith.xla.fences import fence_with


@dataclasses.dataclass(frozen=True)
class Widened(Arithmetic):
    """Computes in doubles, and rounds each result to `dtype`.

    A double has over twice the digits and range, so a product is exact, and rounding a sum,
    quotient or root twice equals rounding it once. Only the FMA needs more.
    """

    dtype: np.dtype
    keep_subnormals: bool

    @property
    def keeps_subnormals(self) -> bool:
        return self.keep_subnormals

    def load(self, x: ArrayLike) -> Array:
        return self._round(casts.widen(jnp.asarray(x), self.keep_subnormals))

    def store(self, x: Array, dtype: DTypeLike) -> Array:
        return casts.narrow(x, dtype, self.keep_subnormals)

    def add(self, a: Array, b: Array) -> Array:
        return self._round(fence_with(a, b) + fence_with(b, a))

    def mul(self, a: Array, b: Array) -> Array:
        return self._round(a * b)

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        return self._round(sum_to_odd(a * b, c))

    def div(self, a: Array, b: Array) -> Array:
        return self._round(a / fence_with(b, a))

    def sqrt(self, a: Array) -> Array:
        return self._round(jnp.sqrt(a))

    def _round(self, x: Array) -> Array:
        return casts.round_to(x, self.dtype, self.keep_subnormals)
