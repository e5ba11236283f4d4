"""Compares each case's recordings with one another. No verdict can stand in for that."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from parity.diff import Diff, diff
from parity.kernels.case import Case
from parity.verdict import Result

# The errors of `torch.sqrt` are stored among the inputs, but they are the release's own doing.
_NO_INPUTS = ("/root_error",)


@dataclasses.dataclass(frozen=True)
class Recording:
    """One case under one interpreter.

    Attributes:
        bits: Against the last interpreter before it that recorded the case: `same`, `changed`,
            or `other inputs` if the kernel was given something else. The first has `None`.
        passed_over: Tensors that differ only by chance, since a defect reads garbage into them.
    """

    result: Result
    bits: str | None
    diff: Diff | None
    passed_over: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Row:
    """A case, with a recording for each interpreter that could run it."""

    name: str
    kernel: str
    recordings: list[Recording | None]

    def first(self, bits: str) -> int | None:
        """The position of the first interpreter whose recording compares so."""
        return next((i for i, x in enumerate(self.recordings) if x and x.bits == bits), None)

    @property
    def is_same(self) -> bool:
        """Whether the last interpreter was compared with some other, and nothing differed."""
        bits = {x.bits for x in self.recordings if x}
        return self.recordings[-1] is not None and bits == {None, "same"}


@dataclasses.dataclass(frozen=True)
class Release:
    """An interpreter, and what its recordings say of its build."""

    python: str
    label: str
    provenance: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Changes:
    """All that was found."""

    releases: list[Release]
    rows: list[Row]

    @property
    def is_same(self) -> bool:
        """Whether every case is."""
        return bool(self.rows) and all(row.is_same for row in self.rows)

    def by_kernel(self) -> dict[str, list[Row]]:
        """The rows of each kernel."""
        return {x.kernel: [row for row in self.rows if row.kernel == x.kernel] for x in self.rows}


def earliest(rows: list[Row], bits: str) -> int | None:
    """The least `Row.first`."""
    return min((i for row in rows if (i := row.first(bits)) is not None), default=None)


def find(
    cases: list[Case], pythons: list[str], recorded: list[dict[str, tuple[Path, Result]]]
) -> Changes:
    """`recorded` has, for each interpreter, the trace and the result of each case."""
    releases = _releases(pythons, [[result for _, result in x.values()] for x in recorded])
    rows = []
    for name, kernel in ((case.name, case.kernel) for case in cases):
        recordings: list[Recording | None] = [None] * len(releases)
        having = [index for index, each in enumerate(recorded) if name in each]
        if having:
            recordings[having[0]] = Recording(recorded[having[0]][name][1], None, None)
        for old, new in itertools.pairwise(having):
            labels = releases[old].label, releases[new].label
            recordings[new] = _compared(recorded[old][name], recorded[new][name], labels)
        rows.append(Row(name, kernel, recordings))
    return Changes(releases, rows)


def _compared(
    old: tuple[Path, Result], new: tuple[Path, Result], labels: tuple[str, str]
) -> Recording:
    result, garbage = new[1], _garbage(old[1], new[1])
    found = diff(old[0], new[0], skip=_NO_INPUTS)
    tensors = [tensor for tensor in found.tensors if tensor.name not in garbage]
    passed_over = [tensor.name for tensor in found.tensors if tensor.name in garbage]
    found = dataclasses.replace(found, a=labels[0], b=labels[1], tensors=tensors, notes=[])
    if found.identical:
        return Recording(result, "same", None, passed_over)
    return Recording(result, "other inputs" if found.cause else "changed", found, passed_over)


def _garbage(old: Result, new: Result) -> set[str]:
    """What holds uninitialised memory, and the weights that follow from it.

    One model has reproduced both recordings, so it vouches for all in them that is not chance.
    """
    if not old.defects or (old.defects, old.needs) != (new.defects, new.needs):
        return set()
    buffers = {name for name in old.skipped | new.skipped if name.endswith("/momentum_buffer")}
    return buffers | {name.removesuffix("momentum_buffer") + "param" for name in buffers}


def _releases(pythons: list[str], results: list[list[Result]]) -> list[Release]:
    builds = [{k: x for result in each for k, x in result.provenance.items()} for each in results]
    labels = [
        ", ".join(f"{name} {build[name]}" for name in ("torch", "fbgemm") if name in build)
        or python
        for python, build in zip(pythons, builds, strict=True)
    ]
    return [
        Release(python, label if labels.count(label) == 1 else f"{label} (#{number})", build)
        for number, (python, label, build) in enumerate(
            zip(pythons, labels, builds, strict=True), 1
        )
    ]
