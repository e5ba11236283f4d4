"""Tries refimpl's own kernels under other options, and with upstream's defects."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from parity.builds import BUILDS
from parity.check import evidence
from parity.defects import combinations, suspects, with_defects
from parity.identify.findings import Variant
from parity.identify.trial import Candidate, Recording, Trial
from parity.kernels.defect import Defect
from parity.replay import StepFunction, family_of, replayed
from parity.trace.reader import Part


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A variant of refimpl's, apart from subnormals and defects.

    Attributes:
        keywords: For the replay. They hold `match`.
        edit: Changes the options that the trace claims.
        departs: Whether it is not the kernel whose defects are known.
    """

    implementation: str
    options: dict[str, str]
    keywords: dict[str, Any]
    edit: Callable[[Part], Part] = lambda part: part
    departs: bool = False


def trial_of(recording: Recording, kernels: Iterable[Kernel]) -> Trial:
    """The outcome of a `search` for each."""
    trial = Trial(recording.parts[0].kernel, [recording])
    for kernel in kernels:
        search(trial, recording.parts, kernel)
    return trial


def search(trial: Trial, parts: list[Part], kernel: Kernel) -> None:
    """A defect is tried only where the variant without it does not fit."""
    if trial.run_both_ways(functools.partial(_candidate, kernel, ())) or kernel.departs:
        return
    supposed = [_supposed(kernel, part) for part in parts]
    enough: list[set[Defect]] = []
    for defects in combinations(suspects(supposed)):
        if any(fewer <= set(defects) for fewer in enough):
            continue
        make = functools.partial(_candidate, kernel, defects)
        reads_garbage = any(defect.reads_garbage for defect in defects)
        if trial.run_both_ways(make):
            enough.append(set(defects))
            if reads_garbage and (taken := _unknown(make("keep"), trial)):
                trial.note(f"uninitialised memory was taken from the trace: {', '.join(taken)}")
        elif reads_garbage and (unknown := _unknown(make("keep"), trial)):
            trial.note(
                f"with {defects[0].name}, refimpl.{kernel.implementation} gives every bit but "
                f"those of {', '.join(unknown)} that come from uninitialised memory or a race"
            )
        else:
            continue
        for defect in defects:
            trial.note(f"{defect.name}: {defect.summary}")


def _unknown(candidate: Candidate, trial: Trial) -> list[str]:
    """The outputs that it cannot predict in full, if it gives every other bit."""
    unknown: dict[str, None] = {}
    for step, tensors in replayed(candidate.build, trial.stages[-1]):
        if evidence.wrong_outputs(step, tensors):
            return []
        unknown |= dict.fromkeys(evidence.unpredictable(step, tensors))
    return list(unknown)


def _supposed(kernel: Kernel, part: Part) -> Part:
    """The part as if it came from this variant's device, and from the release with most defects."""
    device = BUILDS[kernel.keywords["match"]].device
    return dataclasses.replace(kernel.edit(part), provenance={"device": device, "torch": "2.13.0"})


def _candidate(kernel: Kernel, defects: Sequence[Defect], subnormals: str) -> Candidate:
    def right(part: Part) -> StepFunction:
        return family_of(part).build(part, kernel.keywords | {"subnormals": subnormals})

    def build(part: Part) -> StepFunction:
        return with_defects(right, defects)(_supposed(kernel, part))

    options = {"match": kernel.keywords["match"]} | kernel.options | {"subnormals": subnormals}
    if defects:
        options["defect"] = ", ".join(defect.name for defect in defects)
    return Candidate(Variant(f"refimpl.{kernel.implementation}", options), build)
