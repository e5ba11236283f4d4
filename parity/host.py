"""refimpl's arithmetic in NumPy, so that trying another variant compiles nothing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from refimpl import arith

_BLOCK = 8192


@dataclasses.dataclass(frozen=True)
class Host(arith.Arithmetic):
    """Callers silence NumPy's warnings. What NumPy cannot round once goes to refimpl."""

    dtype: np.dtype
    keep_subnormals: bool

    def load(self, x: Any) -> Any:
        return self.store(self._flushed(np.asarray(x)), self.dtype)

    def store(self, x: Any, dtype: DTypeLike) -> Any:
        if x.dtype == np.float64 and dtype == jnp.bfloat16:
            return self._in_refimpl(np.dtype(dtype), x)
        return self._flushed(x.astype(dtype, copy=False))

    def add(self, a: Any, b: Any) -> Any:
        return self._flushed(a + b)

    def mul(self, a: Any, b: Any) -> Any:
        return self._flushed(a * b)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self._in_refimpl(self.dtype, a, b, c)

    def div(self, a: Any, b: Any) -> Any:
        return self._flushed(a / b)

    def sqrt(self, a: Any) -> Any:
        return np.sqrt(a)

    def xlas_power(self, base: float, exponent: int) -> float:
        """As the installed JAX computes it, which is not always the nearest."""
        with jax.enable_x64(True):
            return float(jax.lax.pow(*np.array([base, exponent], self.dtype)))

    def _flushed(self, x: Any) -> np.ndarray:
        x = np.asarray(x)
        if self.keep_subnormals or x.dtype == np.float16:
            return x
        is_tiny = np.abs(x) < jnp.finfo(x.dtype).tiny
        return np.where(is_tiny, x * x.dtype.type(0), x) if is_tiny.any() else x

    def _in_refimpl(self, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
        """In blocks of one size, which compile once."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        size = int(np.prod(shape))
        blocks = np.zeros((len(operands), max(1, -(-size // _BLOCK)), _BLOCK), operands[0].dtype)
        for row, x in zip(blocks, operands, strict=True):
            row.reshape(-1)[:size].reshape(shape)[...] = x
        precision = arith.Precision(dtype, self.keep_subnormals)
        with jax.enable_x64(True):
            results = [_round_once(precision, *block) for block in blocks.swapaxes(0, 1)]
        return np.concatenate(results)[:size].reshape(shape)


@arith.kernel(0)
def _round_once(precision: arith.Precision, *operands: jax.Array) -> jax.Array:
    """One operand, or the FMA of three."""
    ar = precision.portable()
    loaded = [ar.load(x) for x in operands]
    return ar.store(ar.fma(*loaded) if len(loaded) == 3 else loaded[0], precision.dtype)
