"""Trees that have a name, but no order in refimpl. Each is an expression over some positions."""

from collections.abc import Sequence
from typing import Any

_LANES, _LONGEST_BLOCK = 8, 128
_WINDOW = 32


def _numpy(terms: Sequence[Any]) -> str:
    """Halves down to a block, which goes into lanes. What is left over joins at the end."""
    if len(terms) < _LANES:
        return _in_order(terms)
    if len(terms) > _LONGEST_BLOCK:
        half = len(terms) // 2 // _LANES * _LANES
        return _in_order([_numpy(terms[:half]), _numpy(terms[half:])])
    body = len(terms) // _LANES * _LANES
    lanes = [_in_order(terms[lane:body:_LANES]) for lane in range(_LANES)]
    while len(lanes) > 1:
        lanes = [_in_order(pair) for pair in zip(lanes[::2], lanes[1::2], strict=True)]
    return _in_order([*lanes, *terms[body:]])


def _xla(terms: Sequence[Any]) -> str:
    """Windows, padded evenly at both ends, and then windows of their sums."""
    while len(terms) > _WINDOW:
        starts = range(-(-len(terms) % _WINDOW // 2), len(terms), _WINDOW)
        terms = [_in_order(terms[max(start, 0) : start + _WINDOW]) for start in starts]
    return _in_order(terms)


def _in_order(terms: Sequence[Any]) -> str:
    return "(" * (len(terms) - 1) + str(terms[0]) + "".join(f" + {term})" for term in terms[1:])


LIBRARY_TREES = {"NumPy's pairwise sum": _numpy, "XLA:CPU's windows of 32": _xla}
