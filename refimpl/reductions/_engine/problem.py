"""What is to be reduced: all that an order may depend on."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from refimpl.arith import Precision

Axis = int | Sequence[int] | None

LARGEST = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Problem:
    """A reduction of a contiguous array.

    Attributes:
        function: `sum`, `mean`, `var`, `std`, `norm1`, `norm2` or `norminf`.
        axes: Ascending, and not negative.
        accumulator: The dtype that the caller asked for, if any.
    """

    function: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: np.dtype
    accumulator: np.dtype | None = None
    keep_subnormals: bool = False
    correction: float = 1.0
    # To NumPy, float64 equals None, so by that field alone jit would take one for the other.
    _has_accumulator: bool = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_has_accumulator", self.accumulator is not None)
        if self.length > LARGEST:
            raise ValueError(f"a reduction takes at most 2**31 - 1 terms, got {self.length}")

    @property
    def length(self) -> int:
        """The number of terms in each result."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Without the reduced axes."""
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    @property
    def outputs(self) -> int:
        """The number of results."""
        return math.prod(self.result_shape)

    @property
    def columns(self) -> int:
        """How many results have their terms side by side in memory: 1 for an inner reduction."""
        runs = self.runs()
        return runs[0][1] if runs and not runs[0][0] else 1

    @property
    def rows(self) -> int:
        """How many such groups of results there are."""
        return self.outputs // self.columns

    @property
    def is_variance(self) -> bool:
        """Whether it is `var` or `std`."""
        return self.function in ("var", "std")

    def runs(self) -> list[tuple[bool, int]]:
        """Neighbouring axes merged, innermost first: whether they are reduced, and their size."""
        axes = [(axis in self.axes, size) for axis, size in enumerate(self.shape) if size != 1]
        groups = itertools.groupby(reversed(axes), key=operator.itemgetter(0))
        return [(reduced, math.prod(size for _, size in run)) for reduced, run in groups]

    def precision(self, default: Any = None) -> Precision:
        """The accumulator's: the caller's choice, or `default`, or at least f32."""
        dtype = self.accumulator or default
        if dtype is None:
            return Precision.of(self.dtype, self.keep_subnormals)
        return Precision(np.dtype(dtype), self.keep_subnormals)

    def arrange(self, x: Any) -> Any:
        """The input as `(rows, length, columns)`, with terms and results each in C order."""
        runs = self.runs()[::-1]
        last = len(runs) - (self.columns != 1)
        rows = [i for i in range(last) if not runs[i][0]]
        terms = [i for i in range(last) if runs[i][0]]
        x = x.reshape([size for _, size in runs]).transpose(*rows, *terms, *range(last, len(runs)))
        return x.reshape(self.rows, self.length, self.columns)


def checked_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """NumPy's rules: `None` is all axes, and `()` is none."""
    if axis is None:
        return tuple(range(ndim))
    try:
        given = [operator.index(one) for one in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(
            f"axis must be None, an integer or a sequence of them, known before jit; got {axis!r}"
        ) from None
    for one in given:
        if not -ndim <= one < ndim:
            raise ValueError(f"axis {one} is out of range for an array of {ndim} dimensions")
    axes = sorted(one % ndim for one in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {tuple(given)} names an axis twice")
    return tuple(axes)
