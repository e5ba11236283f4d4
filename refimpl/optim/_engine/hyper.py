"""Hyperparameters: their forms, their checks, and their way into a kernel as doubles."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from refimpl.arith import SCALARS, Double, casts, kernel


@dataclasses.dataclass(frozen=True, eq=False)
class Tabulated:
    """A double for each step. See `tabulated`."""

    words: np.ndarray

    def __call__(self, count: ArrayLike) -> Double:
        return Double(jnp.asarray(self.words)[jnp.clip(count, 0, len(self.words) - 1)])


Scalar = ArrayLike | Double
Hyperparameter = Scalar | Callable[[Array], Scalar]


def double(value: float) -> Double:
    """Wrap a Python float so that it crosses `jit` with all 64 bits, and without recompiling.

    For schedulers that decide on the host, such as `ReduceLROnPlateau`.

    Example:
        >>> import jax, jax.numpy as jnp, refimpl
        >>> tx, params = refimpl.sgd(), jnp.ones(1)
        >>> rate = refimpl.double(0.25)
        >>> jax.jit(tx.step)(params, tx.init(params), params, learning_rate=rate)[0].tolist()
        [0.75]
    """
    if isinstance(value, jax.core.Tracer):
        raise TypeError("refimpl.double got a traced value: call it outside jit, on a Python float")
    return Double(np.array([float(value)], "<f8").view("<u4"))


def tabulated(values: Iterable[float]) -> Tabulated:
    """A schedule that lists a double for each step, and then stays at the last.

    PyTorch's schedulers compute in doubles and Optax's in f32, so an exact port lists what
    the PyTorch scheduler gave.

    Example:
        >>> import refimpl
        >>> tx = refimpl.adamw(refimpl.tabulated(1e-3 * 0.99**step for step in range(1000)))
    """
    table = np.array([float(value) for value in values], "<f8")
    if not table.size:
        raise ValueError("refimpl.tabulated needs at least one value")
    if not np.isfinite(table).all():
        raise ValueError(f"refimpl.tabulated got {table[~np.isfinite(table)][0]} among its values")
    return Tabulated(table.view("<u4").reshape(-1, 2))


def is_zero(value: Hyperparameter) -> bool:
    """Whether it is 0 at every step. An array is not: `inject_hyperparams` may change it."""
    return isinstance(value, int | float) and value == 0


def known_value(name: str, value: Hyperparameter) -> float | None:
    """Its value at the first step, unless that is traced or needs a call."""
    if isinstance(value, Tabulated):
        value = Double(value.words[0])
    if callable(value):
        return None
    if isinstance(value, Double):
        traced = isinstance(value.words, jax.core.Tracer)
        return None if traced else np.asarray(value.words).view("<f8").item()
    _check_form(name, value)
    return None if isinstance(value, jax.core.Tracer) else float(np.asarray(value).item())


def check_range(low: float = 0.0, below: float = math.inf, **values: Hyperparameter) -> None:
    """Refuse values outside `[low, below)`, as upstream's constructors do."""
    for name, value in values.items():
        known = known_value(name, value)
        if known is not None and not low <= known < below:
            raise ValueError(f"{name} must be in [{low:g}, {below:g}), got {known}")


def evaluate(name: str, value: Hyperparameter, count: Array) -> Double:
    """Its value at the step `count`, which a `kernel` sees as an f64 scalar."""
    # A schedule runs under the user's own x64 setting, so it gives what it gives in Optax.
    scalar = value(count) if callable(value) else value
    if isinstance(scalar, Double):
        return scalar
    _check_form(name, scalar)
    return _promoted(scalar) if isinstance(scalar, Array) else double(np.asarray(scalar).item())


@kernel(returns_words=True)
def _promoted(scalar: Array) -> Any:
    # A CPU's conversion flushes an f32, so the others must too.
    return SCALARS.load(casts.flush(scalar) if scalar.dtype == jnp.float32 else scalar).reshape(())


def _check_form(name: str, value: Any) -> None:
    if isinstance(value, int | float):
        return
    if not isinstance(value, Array | np.ndarray | np.number) or jnp.iscomplexobj(value):
        raise TypeError(
            f"{name} must be a real number, an array or a schedule, got {type(value).__name__}"
        )
    if value.size != 1:
        raise ValueError(f"{name} must have one element, got shape {value.shape}")
    if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
        raise TypeError(
            f"{name} is {value.dtype}, too narrow for a hyperparameter: pass a float or an f32 "
            "array (to optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32)"
        )
