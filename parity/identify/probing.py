"""Turns a black-box sum into an order that `refimpl.reductions` can run."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from parity import compare
from parity.host import Host
from parity.identify.library_trees import LIBRARY_TREES
from parity.identify.probes import Box, NoOrderError, probe
from parity.identify.trees import SumTree
from parity.kernels.reductions.variants import reduced, short_name
from refimpl import reductions
from refimpl.arguments import float_dtype
from refimpl.reductions._engine.describe import drawn
from refimpl.reductions._engine.problem import Axis, Problem, checked_axes
from refimpl.reductions.catalogue import known_orders
from refimpl.reductions.explicit import additions

# In fp16, more ones than this would add up to something that the huge number does not swamp.
_MOST_TERMS, _MOST_IN_FLOAT16 = 1 << 16, 1 << 15
_CHECKS_OF_EACH_KIND = 40
_WITHOUT_A_TREE = reductions.Exact(), reductions.Compensated()


@dataclasses.dataclass(frozen=True)
class RecoveredSum:
    """Attributes:
    order, subnormals: With these, `reductions.sum` gave the function's bits on all fresh inputs.
    tree: `None` for an exact or a compensated sum.
    equals: The known orders that have the same tree and roundings for this shape.
    """

    order: reductions.Order = dataclasses.field(repr=False)
    subnormals: str
    tree: SumTree | None
    equals: list[str]

    def __str__(self) -> str:
        known = ", ".join(self.equals) or "no known order"
        precisions = f", in {' and '.join(dict.fromkeys(self.tree.dtypes))}" if self.tree else ""
        head = f'equals {known}{precisions}; subnormals="{self.subnormals}"'
        return f"{head}\n{self.tree}" if self.tree else head


def recover_sum(
    function: Callable[[np.ndarray], Any],
    shape: int | Sequence[int],
    axis: Axis = None,
    *,
    dtype: DTypeLike = "float32",
) -> RecoveredSum:
    """Find the tree in which `function` adds, by probing, and confirm it on random data.

    Args:
        function: Sums a NumPy array of this `shape` and `dtype` over `axis`. Of several results,
            the first is probed. A wider result is rounded to `dtype`.

    Raises:
        NoOrderError: If it is no fixed tree, or none that `refimpl.reductions` can run.

    Example:
        >>> import numpy as np
        >>> recover_sum(lambda x: x[0] + x[2] + x[1], 3).order.expression
        '((0 + 2) + 1)'
    """
    shape, storage = np.broadcast_shapes(shape), np.dtype(float_dtype("dtype", dtype))
    problem = Problem("sum", shape, checked_axes(axis, len(shape)), storage)
    most = _MOST_IN_FLOAT16 if storage == np.float16 else _MOST_TERMS
    if not (2 <= problem.length <= most and problem.outputs):
        raise ValueError(f"probing takes 2 to {most:,} terms in {storage}, and at least one result")
    box = Box(function, problem)
    with np.errstate(all="ignore"):
        return _recovered(box)


def _recovered(box: Box) -> RecoveredSum:
    problem = box.problem
    smallest = float(jnp.finfo(problem.dtype).smallest_subnormal)
    keeps = problem.dtype != np.float16 and box.of({0: smallest, 1: smallest}) != 0
    subnormals = "keep" if keeps else "flush"
    inputs = np.concatenate(list(_fresh_inputs(problem)))
    results = np.array([box(terms) for terms in inputs])
    results = Host(problem.dtype, keep_subnormals=True).load(results)
    is_tiny = np.arange(len(inputs)) >= len(inputs) - _CHECKS_OF_EACH_KIND

    def wrong(order: reductions.Order) -> int:
        with jax.enable_x64(problem.dtype == np.float64):
            ours = reductions.sum(inputs, 1, order=order, subnormals=subnormals)
        # The sign of a flushed zero depends on where a +0 is added, which no probe shows.
        is_flushed = (not keeps) & is_tiny & (results == 0) & (np.asarray(ours) == 0)
        return int((compare.differs(results, np.asarray(ours)) & ~is_flushed).sum())

    try:
        tree = probe(box)
    except NoOrderError:
        if not (fitting := [order for order in _WITHOUT_A_TREE if not wrong(order)]):
            raise
        return RecoveredSum(fitting[0], subnormals, None, list(map(short_name, fitting)))
    if (width := max(map(len, tree.additions))) > 2:
        raise NoOrderError(
            f"up to {width} terms meet in one addition, which refimpl cannot run: it fuses them, "
            "as a matrix unit does, or reorders them by size. This error's `tree` shows where",
            tree,
        )
    working = tree.dtypes[-1]
    from_zero = not np.signbit(box(np.full(problem.length, -0.0, problem.dtype)))
    is_usual = working == problem.precision().dtype.name
    order = reductions.Explicit(tree.expression(working), None if is_usual else working, from_zero)
    if count := wrong(order):
        raise NoOrderError(
            f"the tree that probing found gives other bits for {count} of {len(inputs)} random "
            "inputs: it may compensate, depend on the data, or not round to nearest",
            tree,
        )
    problem = dataclasses.replace(problem, accumulator=jnp.dtype(working), keep_subnormals=keeps)
    examples = [(box.array(inputs[row]), results[row]) for row in range(4)]
    return RecoveredSum(order, subnormals, tree, list(_names(order, problem, examples)))


def _fresh_inputs(problem: Problem) -> Iterator[np.ndarray]:
    """The first kinds cancel, since the rounding of a half-precision result hides the rest.

    The last is about as small as the smallest normal number.
    """
    rng, info = np.random.default_rng(1), jnp.finfo(problem.dtype)
    shape = _CHECKS_OF_EACH_KIND, problem.length

    def between(low: int, high: int) -> np.ndarray:
        return rng.uniform(-2, 2, shape) * np.exp2(rng.integers(low, high, shape, endpoint=True))

    def cancelling(x: np.ndarray) -> np.ndarray:
        half = problem.length // 2
        x[:, half : 2 * half] = -x[:, :half]
        return rng.permuted(x, axis=1)

    kinds = (
        cancelling(between(-14, 8)),
        cancelling(between(max(-100, info.minexp - 10), min(100, info.maxexp - 8))),
        between(-8, 4),
        rng.standard_normal(shape),
        rng.uniform(0, 1, shape),
        between(-8, 8) * (rng.random(shape) < 4 / problem.length),
        between(info.minexp - 3, info.minexp + 1),
    )
    return (x.astype(problem.dtype) for x in kinds)


def _names(
    order: reductions.Explicit, problem: Problem, examples: list[tuple[np.ndarray, Any]]
) -> Iterator[str]:
    def outline(expression: str) -> list[Any]:
        # The additions into one position keep their order, and that fixes the tree.
        steps = sorted(additions(expression), key=operator.attrgetter("low"))
        return [(low, high, str(dtype)) for low, high, dtype in steps]

    ours = outline(order.expression)
    named = {
        short_name(known): known for known in known_orders(problem) if known not in _WITHOUT_A_TREE
    }
    for name, known in named.items():
        # Sums are quicker to compare than trees, and rule out nearly all.
        with jax.enable_x64(problem.dtype == np.float64):
            agrees = all(
                np.ravel(reduced(known, x, problem))[0] == result for x, result in examples
            )
        if agrees and outline(drawn(known.tree, problem)) == ours:
            yield name
    for name, expression_of in LIBRARY_TREES.items():
        if outline(expression_of(range(problem.length))) == ours:
            yield name
