"""Assertions on trees of arrays, which fail with the report of `parity diff`."""

import dataclasses
from typing import Any

import numpy as np

from parity import compare
from parity.diff import growth, memory
from parity.diff.names import Names
from parity.diff.result import TensorDiff
from parity.diff.runs import tree_run
from parity.diff.text import Diff
from parity.diff.walk import Walk
from parity.files import Stored


def assert_bits_equal(actual: Any, expected: Any) -> None:
    """Assert that two trees of NumPy, JAX or torch arrays have the same bits.

    Names, shapes and dtypes must agree too. -0 differs from +0, and any NaN equals any NaN.
    """
    __tracebackhide__ = True
    if not (found := _compared(actual, expected)).identical:
        raise AssertionError(f"the bits are not equal\n{found}")


def assert_within_ulp(actual: Any, expected: Any, max_ulp: int) -> None:
    """Assert that no two floats are more than `max_ulp` representable values apart.

    The two zeros are 0 apart, and infinity follows the largest number. A NaN is near only to
    another NaN. Integers must be equal, as must names, shapes and dtypes.
    """
    __tracebackhide__ = True
    if not max_ulp >= 0:
        raise ValueError(f"max_ulp must be at least 0, not {max_ulp}")
    found = _compared(actual, expected)
    beyond = [tensor for tensor in found.tensors if _is_beyond(tensor, max_ulp)]
    if beyond or found.unpaired:
        within = len(found.tensors) - len(beyond)
        notes = [f"Not listed, as they differ within the bound: {within}."] if within else []
        found = dataclasses.replace(
            found, tensors=beyond, growth=growth.overall(beyond), notes=notes
        )
        raise AssertionError(f"not within {max_ulp} ULP\n{found}")


def _compared(actual: Any, expected: Any) -> Diff:
    runs = tree_run("expected", {None: expected}), tree_run("actual", {None: actual})
    found = Walk(*runs, Names({}, (), ())).run()
    # Two functions that both return None, or nothing but empty arrays, agree on nothing.
    if found.identical and not any(map(_has_bits, memory.flatten(expected).values())):
        raise ValueError("nothing to compare: neither side holds a number")
    return found


def _has_bits(leaf: Stored) -> bool:
    return not leaf.dtype.hasobject and 0 not in leaf.shape


def _is_beyond(tensor: TensorDiff, max_ulp: int) -> bool:
    (distance,) = tensor.distances
    is_float = compare.is_float(np.dtype(tensor.dtype))
    return not is_float or distance.nans > 0 or distance.max_ulp > max_ulp
