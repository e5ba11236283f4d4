"""Replays a trace and gives the verdict."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from parity import compare
from parity.builds import has_another_dot, match_of, uncovered
from parity.defects import DEFECTS, Builder, Defect
from parity.replay import Outputs, family_of, replayed, replaying
from parity.trace.format import Step
from parity.trace.reader import Part, Trace
from parity.verdict import Located, Mismatch, Result, Verdict

_ATTEMPTS: tuple[dict[str, str], ...] = ({}, {"subnormals": "keep"})
_OTHER_DOT = (
    "all is exact but the gradient of per_sample_weights, which comes from a BLAS kernel that "
    "no match covers"
)


def check_trace(name: str, trace: Trace) -> Result:
    """Replay with refimpl's defaults; if the bits differ, with known defects and subnormals."""
    with replaying(trace):
        return _check(name, trace)


def outputs_of(trace: Trace, needs: dict[str, str]) -> Outputs:
    """Each step, and refimpl's outputs for it."""
    with replaying(trace):
        yield from _replay(trace, needs, ())


def _check(name: str, trace: Trace) -> Result:
    first, family = trace.parts[0], family_of(trace.parts[0])
    dtypes = _distinct(map(family.dtypes, trace.parts))
    apart = uncovered(first.provenance)
    notes = [f"recorded on a build that no match covers: {', '.join(apart)}"] if apart else []
    notes += [f"the recording stopped early: {trace.stopped}"] if trace.stopped else []
    result = functools.partial(
        Result,
        name,
        first.kernel,
        ",".join(dtypes),
        _distinct(map(family.describe, trace.parts)),
        steps=sum(part.length for part in trace.parts),
        tensors=_distinct(part.header["columns"]["digests"] for part in trace.parts),
        notes=notes,
        provenance=first.provenance,
        stopped=trace.stopped,
    )
    suspects = [defect for defect in DEFECTS if any(map(defect.applies, trace.parts))]
    recorded = next(filter(None, map(family.recorded, trace.parts)), None)

    mismatches = []
    for needs in _ATTEMPTS:
        mismatch = _first_mismatch(_replay(trace, needs, ()))
        if mismatch is None:
            return result(Verdict.EXACT, needs=needs)
        mismatches.append(mismatch)
        if recorded:
            drift = _Drift(_replay(trace, needs, ()))
            remaining = _first_mismatch(drift.of(_replay(trace, needs | recorded.keywords, ())))
            if remaining is None and drift.ulp is not None:
                mismatch.max_ulp = drift.ulp
                note = f"{recorded.cause}. The largest difference is {drift.size:.2g}"
                return result(Verdict.WITHIN, needs=needs, mismatch=mismatch, notes=[*notes, note])
            mismatches[-1] = remaining or mismatch
        if has_another_dot(first.provenance) and _only_the_dot_differs(trace, needs):
            return result(Verdict.UNVERIFIED, needs=needs, mismatch=mismatch, notes=[_OTHER_DOT])
        for defects in _subsets(suspects):
            unchecked = tuple(end for defect in defects for end in defect.unchecked)
            if _first_mismatch(_replay(trace, needs, defects), unchecked) is None:
                named = {defect.name: defect.summary for defect in defects}
                return result(Verdict.DEFECT, needs=needs, defects=named, mismatch=mismatch)
    slack = family.slack(first)
    if (
        slack
        and (worst := _largest_distance(_replay(trace, {}, ()))) is not None
        and worst <= slack.ulp
    ):
        mismatches[0].max_ulp = worst
        return result(Verdict.WITHIN, mismatch=mismatches[0], notes=[*notes, slack.cause])
    # If subnormals explain the earliest difference, the later one is the news.
    mismatch = max(reversed(mismatches), key=lambda found: found.step)
    causes = [caveat for caveat in trace.caveats if caveat.step <= mismatch.step]
    notes = [*notes, *(f"known cause, from step {cause.step}: {cause.text}" for cause in causes)]
    verdict = Verdict.UNVERIFIED if any(cause.unverified for cause in causes) else Verdict.FAIL
    return result(verdict, mismatch=mismatch, notes=notes)


@dataclasses.dataclass
class _Drift:
    """How far the `plain` replay strays from another, over all steps. A NaN leaves no `ulp`."""

    plain: Outputs
    ulp: int | None = 0
    size: float = 0.0

    def of(self, outputs: Outputs) -> Outputs:
        for (step, tensors), (_, plain) in zip(outputs, self.plain, strict=True):
            for name in step.digests:
                self._add(np.asarray(tensors[name]), np.asarray(plain[name]))
            yield step, tensors

    def _add(self, a: np.ndarray, b: np.ndarray) -> None:
        if self.ulp is not None and (found := compare.difference(a, b)):
            self.ulp = None if found.max_ulp is None else max(self.ulp, found.max_ulp)
            apart = a != b
            self.size = float(np.nanmax(np.abs(a[apart] - b[apart]), initial=self.size))


def _largest_distance(outputs: Outputs) -> int | None:
    """In ULP, over all steps. There is none if a digest or a NaN is all that differs."""
    largest = 0
    for step, tensors in outputs:
        for name, digest in step.digests.items():
            if compare.digest(ours := np.asarray(tensors[name])) == digest:
                continue
            found = compare.difference(step.after[name], ours) if name in step.after else None
            if found is None or found.max_ulp is None:
                return None
            largest = max(largest, found.max_ulp)
    return largest


def _only_the_dot_differs(trace: Trace, keywords: dict[str, Any]) -> bool:
    uses_blas = trace.parts[0].options["dtype"] in ("float32", "float64")
    return uses_blas and _first_mismatch(_replay(trace, keywords, ()), ("per_sample_grad",)) is None


def _replay(trace: Trace, keywords: dict[str, Any], defects: Sequence[Defect]) -> Outputs:
    steps = ((part, step) for part in trace.parts for step in part.steps())
    return replayed(lambda part: _builder(part, keywords, defects)(part), steps)


def _builder(part: Part, keywords: dict[str, Any], defects: Sequence[Defect]) -> Builder:
    keywords = keywords | {"match": match_of(part.provenance)}
    build: Builder = lambda part: family_of(part).build(part, keywords)  # noqa: E731
    for defect in defects:
        if defect.applies(part):
            build = functools.partial(defect.model, build)
    return build


def _first_mismatch(outputs: Outputs, unchecked: tuple[str, ...] = ()) -> Mismatch | None:
    mismatch = None
    for step, tensors in outputs:
        if missing := (step.before.keys() | step.after.keys()) - step.digests.keys():
            raise ValueError(f"step {step.number} has no digest of {min(missing)}")
        if not step.digests:
            raise ValueError(f"step {step.number} has no outputs")
        ours = {n: np.asarray(tensors[n]) for n in step.digests if not n.endswith(unchecked)}
        full = {n: compare.difference(step.after[n], ours[n]) for n in ours if n in step.after}
        differences = {name: found for name, found in full.items() if found}
        if mismatch is None:
            wrong = (
                n for n in ours if n in differences or compare.digest(ours[n]) != step.digests[n]
            )
            if (name := next(wrong, None)) is not None:
                mismatch = Mismatch(step.number, name)
        if mismatch and differences:
            _locate(mismatch, step, differences)
            break
    return mismatch


def _locate(
    mismatch: Mismatch, step: Step[np.ndarray], differences: dict[str, compare.Difference]
) -> None:
    name = mismatch.tensor if mismatch.tensor in differences else next(iter(differences))
    first = differences[name]
    distances = [found.max_ulp for found in differences.values()]
    mismatch.located = Located(step.number, name, first.index, first.expected, first.actual)
    mismatch.differing = sum(found.count for found in differences.values())
    mismatch.elements = sum(tensor.size for tensor in step.after.values())
    mismatch.max_ulp = None if None in distances else max(filter(None, distances), default=0)


def _subsets(defects: list[Defect]) -> Iterator[tuple[Defect, ...]]:
    for size in range(1, len(defects) + 1):
        yield from itertools.combinations(defects, size)


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(lists)))
