"""Runs an order's tree on symbols and on error bounds, instead of on numbers."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refimpl.arith import SCALARS
from refimpl.reductions._engine.accumulators import Accumulator, State, unrolled
from refimpl.reductions._engine.problem import Problem
from refimpl.reductions._engine.terms import Tree, evaluate

_LARGEST_DRAWN = 1 << 15


@dataclasses.dataclass(frozen=True)
class Description:
    """Attributes:
    tree: For the first result, over the positions of its terms. `None` if the array has more
        than 32,768 elements, or the order is not a tree.
    depth: The most additions that any term passes through.
    error_bound: `abs(result - exact) <= error_bound * sum(abs(x))`, unless something overflows
        or underflows.
    """

    tree: str | None
    depth: int
    error_bound: float


def unit_roundoff(dtype: np.dtype, source: np.dtype | None = None) -> float:
    """The largest relative error of rounding to `dtype`: 0 if it holds all of `source`."""
    digits = jnp.finfo(dtype).nmant
    return 0.0 if source is not None and jnp.finfo(source).nmant <= digits else 2.0 ** -(digits + 1)


def compound(*errors: Any) -> Any:
    """The bound after several roundings in a row."""
    return functools.reduce(lambda a, b: a + b + a * b, errors)


def from_tree(tree: Tree, problem: Problem) -> Description:
    """Describe the worst of the results."""
    working, size = problem.precision().dtype, math.prod(problem.shape)

    @jax.jit
    def worst(elements: Array) -> list[Array]:
        bounds = _Bounds(SCALARS, problem.dtype, working)
        root = evaluate(tree, bounds, elements, problem)
        return [x.max() for x in bounds.rounded(root, problem.dtype)]

    shape = problem.rows, problem.length, problem.columns
    with jax.enable_x64(True):
        depth, error = worst(jnp.zeros(shape, jnp.int8))
    drawing = drawn(tree, problem) if size <= _LARGEST_DRAWN else None
    return Description(drawing, int(depth), float(error))


def drawn(tree: Tree, problem: Problem) -> str:
    """The first result's tree."""
    shape = problem.rows, problem.length, problem.columns
    positions = np.broadcast_to(np.arange(problem.length)[:, None], shape)
    return evaluate(tree, _Symbols(SCALARS, problem.precision().dtype), positions, problem).flat[0]


@dataclasses.dataclass(frozen=True)
class _Bounds(Accumulator):
    """A depth, which is -1 for an empty term, and an error bound."""

    storage: np.dtype
    working: np.dtype

    def empty(self) -> State:
        return jnp.int32(-1), jnp.float64(0)

    def lift(self, element: Array) -> State:
        error = unit_roundoff(self.working, self.storage)
        return jnp.zeros_like(element, jnp.int32), jnp.full_like(element, error, jnp.float64)

    def merge(self, a: State, b: State) -> State:
        adds = (a[0] >= 0) & (b[0] >= 0)
        error = compound(jnp.maximum(a[1], b[1]), adds * unit_roundoff(self.working))
        return jnp.maximum(a[0], b[0]) + adds, error

    def rounded(self, state: State, dtype: np.dtype) -> State:
        return state[0], compound(state[1], unit_roundoff(dtype, self.working))


@dataclasses.dataclass(frozen=True)
class _Symbols(Accumulator):
    """Python strings, in NumPy arrays."""

    working: np.dtype

    xp = np

    def empty(self) -> State:
        return np.array("", object)

    def lift(self, element: Any) -> State:
        return _each(str, element)

    def merge(self, a: State, b: State) -> State:
        return _each(lambda a, b: f"({a} + {b})" if a and b else a or b, a, b)

    def rounded(self, state: State, dtype: np.dtype) -> State:
        if not unit_roundoff(dtype, self.working):
            return state
        return _each(lambda x: f"{dtype}{x}" if x[:1] == "(" else x, state)

    def loop(self, count: int, step: Callable[[Any, State], State], state: State) -> State:
        return unrolled(count, step, state)


def _each(function: Callable[..., str], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
