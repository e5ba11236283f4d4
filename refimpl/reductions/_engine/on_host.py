"""Runs an order's tree in NumPy. That suits a search, which would spend its time compiling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.arith import Arithmetic
from refimpl.reductions._engine.accumulators import State, Sum, unrolled
from refimpl.reductions._engine.problem import Problem
from refimpl.reductions._engine.terms import evaluate
from refimpl.reductions.exact import Exact
from refimpl.reductions.order import Order
from refimpl.reductions.textbook import Compensated

_LONGEST_LOOP = 4096


class _TooLong(Exception):
    pass


def on_host(order: Order, ar: Arithmetic, x: np.ndarray, problem: Problem) -> np.ndarray | None:
    """A plain tree's sum or mean, given an `ar` for NumPy. `None` if it had better be compiled."""
    is_plain = not isinstance(order, Compensated | Exact)
    if problem.function not in ("sum", "mean") or not is_plain or not x.size:
        return None
    try:
        total = evaluate(order.tree, _HostSum(ar), problem.arrange(x), problem)
    except _TooLong:
        return None
    result = order._averaged(ar, total, problem) if problem.function == "mean" else total
    return np.reshape(ar.store(result, problem.dtype), problem.result_shape)


class _HostSum(Sum):
    xp = np

    def after_zero(self, state: Any) -> Any:
        return self.ar.add(self.ar.load(0.0), state)

    def loop(self, count: int, step: Callable[[Any, State], State], state: State) -> State:
        if count > _LONGEST_LOOP:
            raise _TooLong
        return unrolled(count, step, state)

    def apart(self, compute: Callable[[], State], sample: Any) -> State:
        return compute()
