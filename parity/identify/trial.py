"""Runs variants against a recording, and keeps the score."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from parity import compare
from parity.identify.findings import Finding, Miss, Variant
from parity.kernels.defect import Partial
from parity.replay import Builder, replayed
from parity.trace.format import Step
from parity.trace.reader import Part, Trace

Steps = Iterable[tuple[Part, Step[np.ndarray]]]

# Enough for a wrong average or maximum to show, and where a recording has its second full step.
MEASURED_STEPS = 10
_FARTHEST = 64.0
# The square of such a number, times another, is still normal in f32.
_ORDINARY = 2.0**-40, 2.0**40


class Candidate(NamedTuple):
    variant: Variant
    build: Builder


@dataclasses.dataclass(frozen=True)
class Recording:
    """A trace's steps, read anew for each pass. They have no provenance, so none can be trusted."""

    trace: Trace
    edit: Callable[[Part, Step[np.ndarray]], tuple[Part, Step[np.ndarray]]] = lambda *same: same

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Without their provenance."""
        return [
            dataclasses.replace(part, provenance={}, header=part.header | {"provenance": {}})
            for part in self.trace.parts
        ]

    def __iter__(self) -> Iterator[tuple[Part, Step[np.ndarray]]]:
        for part in self.parts:
            for step in part.steps():
                yield self.edit(part, step)


def opening(steps: Steps) -> Iterator[tuple[Part, Step[np.ndarray]]]:
    """The steps over which distances are measured."""
    for count, (part, step) in enumerate(steps, 1):
        yield part, step
        if count >= MEASURED_STEPS and step.after:
            return


def distances(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """`log2(1 + ULP)` for each element, so that a few wild ones do not outweigh the rest."""
    bits = np.log2(1.0 + np.maximum(compare.ulps(expected, actual), 1))
    bits = np.where(compare.is_nan(expected) | compare.is_nan(actual), _FARTHEST, bits)
    return bits * compare.differs(expected, actual)


def ordinary_steps(steps: Steps) -> set[int]:
    """The first few, as long as no input is extreme enough for anything to underflow."""
    numbers = set()
    for _, step in itertools.islice(steps, MEASURED_STEPS):
        arrays: tuple[ArrayLike, ...] = (
            *step.inputs.values(),
            *step.before.values(),
            list(step.scalars.values()),
        )
        if not all(map(is_ordinary, arrays)):
            break
        numbers.add(step.number)
    return numbers


def is_ordinary(values: ArrayLike) -> bool:
    """Whether each is zero, or far from the ends of the range."""
    sizes = np.abs(np.asarray(values, np.float64))
    return bool(((sizes == 0) | (sizes >= _ORDINARY[0]) & (sizes <= _ORDINARY[1])).all())


def measure(candidate: Candidate, steps: Steps) -> Miss | None:
    """`None` if it gives every bit. It stops once it has both a difference and a distance.

    What a defect's model cannot predict is a difference too.
    """
    first: tuple[int, str] | None = None
    differing, elements, total = 0, 0, 0.0
    largest: list[int | None] = [0]
    for count, (step, tensors) in enumerate(replayed(candidate.build, steps), 1):
        for name, digest in step.digests.items():
            ours = np.asarray(tensors.get(name, ()))
            is_unknown = isinstance(tensors.get(name), Partial) and not tensors[name].is_input
            is_wrong = is_unknown or compare.digest(ours) != digest
            if (theirs := step.after.get(name)) is not None:
                elements += theirs.size
                if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                    is_wrong, differing = True, differing + theirs.size
                    total += _FARTHEST * theirs.size
                elif found := compare.difference(theirs, ours):
                    is_wrong, differing = True, differing + found.count
                    total += float(distances(theirs.ravel(), ours.ravel()).sum())
                    largest.append(found.max_ulp)
            if is_wrong and first is None:
                first = step.number, name
        if first and count >= MEASURED_STEPS and step.after:
            break
    if first is None:
        return None
    max_ulp = None if None in largest else max(filter(None, largest), default=0)
    return Miss(candidate.variant, *first, differing, elements, max_ulp, total / max(elements, 1))


@dataclasses.dataclass
class Trial:
    """Attributes:
    stages: A variant must pass them all. The last is the whole recording, and those before it
        are cheap excerpts.
    """

    subject: str
    stages: Sequence[Steps]
    tried: int = 0
    fits: list[Variant] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    _misses: list[tuple[int, Miss]] = dataclasses.field(default_factory=list)

    def run(self, candidate: Candidate, skips_excerpts: bool = False) -> Miss | None:
        """Try one variant, and note the outcome."""
        self.tried += 1
        for passed, steps in enumerate(self.stages[-1:] if skips_excerpts else self.stages):
            if miss := measure(candidate, steps):
                self._misses.append((passed, miss))
                return miss
        self.fits.append(candidate.variant)
        return None

    def run_both_ways(self, make: Callable[[str], Candidate]) -> bool:
        """Try `make(subnormals)` flushing and, if that can matter, keeping. Whether either fits."""
        miss = self.run(make("flush"))
        if miss and miss.step in self._ordinary_steps:
            return False
        return self.run(make("keep")) is None or miss is None

    def note(self, text: str) -> None:
        """Add a remark, once."""
        self.notes += [text] * (text not in self.notes)

    def finding(self) -> Finding:
        """The outcome of all runs."""
        nearest: dict[str, Miss] = {}
        for _, miss in sorted(self._misses, key=lambda x: (-x[0], x[1].distance, -x[1].step)):
            nearest.setdefault(miss.variant.implementation, miss)
        misses = [] if self.fits else list(nearest.values())
        outputs = [list(step.digests) for _, step in self.stages[-1]]
        steps, tensors = len(outputs), list(dict.fromkeys(itertools.chain(*outputs)))
        return Finding(self.subject, steps, tensors, self.tried, self.fits, misses, self.notes)

    @functools.cached_property
    def _ordinary_steps(self) -> set[int]:
        return ordinary_steps(self.stages[0])


def uses(parts: list[Part], scalar: str) -> bool:
    """Whether a hyperparameter is ever other than 0."""
    return any(
        name.rpartition("/")[2] == scalar and part.constants.get(name) != 0
        for part in parts
        for name in part.header["columns"]["scalars"]
    )
