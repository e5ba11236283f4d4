"""Large inputs that a trace stores as a short pattern. This rule is part of the format."""

import math
from collections.abc import Sequence

import numpy as np


def spread(
    bits: np.ndarray, shape: Sequence[int], cancelling: Sequence[int] | None = None
) -> np.ndarray:
    """A tensor of `shape` that repeats a pattern of floats, given as signed integers.

    Over the axes in `cancelling`, the second half of the terms is the first half, rotated and
    negated, with a zero between them if their number is odd. The exact sum is then zero, so a
    computed sum shows nothing but its rounding errors.
    """
    if cancelling is None:
        return _repeat(bits, shape)
    kept = [axis for axis in range(len(shape)) if axis not in cancelling]
    outputs, length = (math.prod(shape[axis] for axis in axes) for axes in (kept, cancelling))
    first = _repeat(bits, (outputs, length // 2))
    second = np.roll(first, length // 6 + 1, axis=1) ^ np.iinfo(bits.dtype).min
    rows = np.concatenate([first, np.zeros((outputs, length % 2), bits.dtype), second], axis=1)
    axes = [*kept, *cancelling]
    return rows.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)).copy()


def spread_floats(
    pattern: np.ndarray, shape: Sequence[int], cancelling: Sequence[int] | None = None
) -> np.ndarray:
    """The same, from floats to floats."""
    return spread(pattern.view(f"i{pattern.itemsize}"), shape, cancelling).view(pattern.dtype)


def _repeat(bits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    size = math.prod(shape)
    return np.tile(bits, -(-size // len(bits)))[:size].reshape(shape)
