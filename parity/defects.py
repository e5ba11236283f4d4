"""Known defects of upstream's kernels.

A mismatch is put down to a defect only if the defect's model then gives the recorded bits.
So a defect cannot hide a fault of refimpl's.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from parity.kernels import SPECS
from parity.kernels.defect import Defect, Partial
from parity.replay import Builder, StepFunction, Tensors
from parity.trace.reader import Part

DEFECTS: tuple[Defect, ...] = tuple(
    defect for spec in SPECS if spec.has_defects for defect in spec.load("defects").DEFECTS
)


def suspects(parts: Sequence[Part]) -> list[Defect]:
    """Those that these parts could show."""
    return [defect for defect in DEFECTS if any(map(defect.applies, parts))]


def combinations(defects: Sequence[Defect]) -> Iterator[tuple[Defect, ...]]:
    """Every choice of at least one, the smallest first."""
    for size in range(1, len(defects) + 1):
        yield from itertools.combinations(defects, size)


def with_defects(right: Builder, defects: Sequence[Defect]) -> Builder:
    """Builds a part's step with those of the defects that apply to it."""

    def on_values(part: Part) -> StepFunction:
        take_step = right(part)
        return lambda tensors, step: take_step(_values(tensors), step)

    def build(part: Part) -> StepFunction:
        model = on_values if any(defect.reads_garbage for defect in defects) else right
        for defect in defects:
            if defect.applies(part):
                model = functools.partial(defect.model, model)
        return model(part)

    return build


def _values(tensors: Tensors) -> Tensors:
    return {name: x.values if isinstance(x, Partial) else x for name, x in tensors.items()}
