"""An order that is spelled out, addition by addition."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from refimpl.arguments import float_dtype
from refimpl.arith import Precision
from refimpl.reductions._engine.describe import Description
from refimpl.reductions._engine.problem import Problem
from refimpl.reductions._engine.terms import Terms, follow
from refimpl.reductions.order import Order

_TOKEN = re.compile(r"(?:b?float\d\d)?\(|[0-9]+|\S")


class Addition(NamedTuple):
    """Joins two partial sums, each named by its lowest position, and may then round."""

    low: int
    high: int
    dtype: np.dtype | None


@dataclasses.dataclass(frozen=True)
class Explicit(Order):
    """One tree for one number of terms, in the notation of `describe`.

    Attributes:
        expression: Each position once. `float16(0 + 1)` rounds that partial sum.
        accumulator: The name of the dtype of each addition, if not the usual one.
        from_zero: Whether the sum starts at +0, so that a sum of only -0 is +0.

    Example:
        >>> import jax.numpy as jnp
        >>> from refimpl import reductions
        >>> order = reductions.Explicit("((0 + 2) + 1)")
        >>> print(reductions.sum(jnp.array([1e9, 1.0, -1e9]), order=order))
        1.0
    """

    expression: str
    accumulator: str | None = None
    from_zero: bool = False

    def __post_init__(self) -> None:
        float_dtype("accumulator", self.accumulator)
        additions(self.expression)

    def tree(self, terms: Terms) -> Terms:
        steps = additions(self.expression)
        if len(terms) != len(steps) + 1:
            raise ValueError(f"this order adds {len(steps) + 1} terms, not {len(terms)}")
        terms = terms.after_zero() if self.from_zero else terms
        return follow(terms, steps) if steps else terms[0]

    def _precision(self, problem: Problem) -> Precision:
        return problem.precision(float_dtype("accumulator", self.accumulator))

    def _describe(self, problem: Problem) -> Description:
        working = self._precision(problem).dtype
        return super()._describe(dataclasses.replace(problem, accumulator=working))


def additions(expression: str) -> list[Addition]:
    """In an order in which they can be done. A loop, since a tree may be as deep as it is long."""
    steps, positions = [], []
    stack: list[int | str] = []
    for token in _TOKEN.findall(expression):
        match [*stack[-4:], token]:
            case [str(opening), int(a), "+", int(b), ")"] if opening.endswith("("):
                dtype = float_dtype("a rounding", opening[:-1] or None)
                steps.append(Addition(min(a, b), max(a, b), dtype))
                stack[-4:] = [min(a, b)]
            case _ if token.isascii() and token.isdigit():
                positions.append(int(token))
                stack.append(int(token))
            case _:
                stack.append(token)
    if stack != [0] or sorted(positions) != list(range(len(positions))):
        raise ValueError(
            "expression must add each position from 0 once, with parentheses around each "
            f"addition, as in '((0 + 2) + 1)'; got {expression[:60]!r}"
        )
    return steps
