"""Reads a black-box sum's tree off its results, on inputs that make additions lose terms.

With a huge number at one position, its negative at another, and ones elsewhere, every one that
joins either of them before they cancel is lost. So the result counts the terms outside the
smallest subtree that holds both.

Reference:
    Xie, Gao, Wang and Xue, "Revealing Floating-Point Accumulation Orders in Software/Hardware
    Implementations" (FPRev), 2025.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from parity.identify.trees import SumTree
from refimpl.reductions._engine.problem import Problem

# Even an accumulator in bf16 counts this far.
_EXACT_COUNTS = 256
_DEEPEST = 256
_PRECISIONS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
# The huge number and the one. They have room to spare in f32, and only just enough in fp16.
_WIDE, _NARROW = (1.5 * 2.0**126, 1.0), (1.5 * 2.0**15, 2.0**-24)


class NoOrderError(ValueError):
    """No order reproduces the function. `tree` is what probing found, if it found a tree."""

    def __init__(self, message: str, tree: SumTree | None = None) -> None:
        super().__init__(message)
        self.tree = tree


@dataclasses.dataclass(frozen=True)
class Box:
    """A function of an array, seen as a function of its first result's terms."""

    function: Callable[[np.ndarray], Any]
    problem: Problem

    def array(self, terms: np.ndarray) -> np.ndarray:
        """A fresh input, with zeros for the other results."""
        shape, axes = self.problem.shape, self.problem.axes
        x = np.zeros(shape, self.problem.dtype)
        first = tuple(slice(None) if axis in axes else 0 for axis in range(len(shape)))
        x[first] = terms.reshape([shape[axis] for axis in axes])
        return x

    def __call__(self, terms: np.ndarray) -> float:
        result = np.asarray(self.function(self.array(terms)))
        if result.size != self.problem.outputs:
            raise ValueError(
                f"function gave shape {result.shape}, not {self.problem.result_shape}: "
                "pass the axis that it sums"
            )
        return float(result.flat[0])

    def of(self, values: dict[int, float]) -> float:
        """With zeros at all other positions."""
        terms = np.zeros(self.problem.length, self.problem.dtype)
        terms[list(values)] = list(values.values())
        return self(terms)


def probe(box: Box) -> SumTree:
    """The tree, if all answers agree with one."""
    length = box.problem.length
    is_narrow = box.problem.dtype == np.float16 or box.of({0: _WIDE[0]}) != _WIDE[0]
    prober = _Prober(box, *(_NARROW if is_narrow else _WIDE), list(range(length)))
    if box.of({0: 3.0}) != 3.0:
        raise NoOrderError("it is no sum: a 3 among zeros does not give 3")
    if box.of({0: prober.one}) != prober.one:
        raise NoOrderError("it flushes fp16's subnormals, which leaves too little range to probe")
    prober.subtree(list(range(length)))
    return SumTree(length, prober.additions, prober.precisions())


@dataclasses.dataclass
class _Prober:
    """Attributes:
    terms: For each node, the position of one of its terms.
    """

    box: Box
    huge: float
    one: float
    terms: list[int]
    additions: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    _rng: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def subtree(self, positions: list[int], depth: int = 0) -> int:
        """Climbs from one term to the root. A random start keeps a chain to n log n calls."""
        if depth > _DEEPEST:
            raise NoOrderError(f"it seems to add more than {_DEEPEST} terms at once")
        start = node = positions.pop(self._rng.integers(len(positions)))
        for level in self._levels(start, positions):
            other = self.subtree(level, depth + 1)
            if self._takes_in(other, start):
                self.additions[-1] += (node,)
            else:
                self.additions.append((node, other))
                self.terms.append(start)
            node = len(self.terms) - 1
        return node

    def precisions(self) -> list[str]:
        """For each addition. The root's shows only in the result, so it is given the widest."""
        siblings = {
            node: operands[index - 1]
            for operands in self.additions
            for index, node in enumerate(operands)
        }
        nodes = enumerate(self.additions[:-1], self.box.problem.length)
        found = [self._precision(a, b, siblings[node]) for node, (a, b, *_) in nodes]
        usual = self.box.problem.precision().dtype.name
        return [*found, max(found, key=_PRECISIONS.__getitem__, default=usual)][
            : len(self.additions)
        ]

    def _levels(self, start: int, positions: Sequence[int]) -> list[list[int]]:
        """The positions, grouped by the addition at which they meet `start`, earliest first."""
        if len(positions) < 2:
            return [[*positions]] if positions else []
        terms = np.zeros(self.box.problem.length, self.box.problem.dtype)
        terms[positions], terms[start] = self.one, self.huge
        groups = collections.defaultdict(list)
        for position in positions:
            terms[position] = -self.huge
            groups[self.box(terms) / self.one].append(position)
            terms[position] = self.one

        levels: list[list[int]] = []
        outside = 0
        for count, group in sorted(groups.items()):
            if count == outside < _EXACT_COUNTS:
                levels.append(group)
            elif count >= _EXACT_COUNTS and outside >= _EXACT_COUNTS:
                # A rounded count still has the right order, but may stand for several levels.
                levels += self._levels(start, group)[::-1]
            else:
                raise NoOrderError(
                    "its results agree with no fixed tree: it may compensate, sort its terms, "
                    "vary from call to call, or accumulate too widely to lose any"
                )
            outside += len(group)
        return levels[::-1]

    def _takes_in(self, node: int, position: int) -> bool:
        """Whether the newest addition also takes the partial sum with this position in it."""
        if node < self.box.problem.length:
            return False
        a, b = (self.terms[operand] for operand in self.additions[-1][:2])
        return self.box.of({a: self.huge, b: -self.huge, position: self.one}) == 0

    def _precision(self, a: int, b: int, sibling: int) -> str:
        """The fewest digits in which `a + b` loses a small `b`, before `sibling` cancels `a`."""
        large = 2.0**14
        for name, digits in _PRECISIONS.items():
            small = large * 2.0**-digits
            values = zip((a, b, sibling), (large, small, -large), strict=True)
            is_seen = small >= float(jnp.finfo(self.box.problem.dtype).smallest_subnormal)
            if not is_seen or self.box.of({self.terms[node]: x for node, x in values}) != small:
                return name
        raise NoOrderError("it accumulates in more digits than a float64 has")
