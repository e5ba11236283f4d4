"""A comparison in words. The terminal, assertions and the page all say these."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from parity.diff.result import Comparison, Distance, Element, Number, TensorDiff
from parity.report import counted, printable

_COLUMNS = ("tensor", "from step", "at step", "differ", "max ULP", "max abs", "bias", "growth")

_CALLS = {
    "noise": "It looks like rounding noise",
    "drift": "It looks like a systematic drift",
    "unclear": "Noise or drift is unclear",
}
_MOST_TENSORS = 20


class Diff(Comparison):
    """How two runs differ. `print` it for the report."""

    def __repr__(self) -> str:
        return describe(self)


def describe(diff: Comparison, most: int | None = _MOST_TENSORS) -> str:
    """The report, with a row for at most so many tensors. What is unpaired is always listed."""
    shown = diff.tensors[:most]
    table = _table(rows(diff, shown)) if shown else []
    if hidden := len(diff.tensors) - len(shown):
        table.append(f"and {hidden:,} more: --all lists them, as does .tensors")
    sections = [
        [f"A: {diff.a}", f"B: {diff.b}"],
        list(summary(diff)),
        table,
        _titled("Patterns", pattern_lines(shown)),
        _titled("Inputs that differ", input_lines(diff)[:most]),
        _titled("Not paired", unpaired_lines(diff)),
        _titled("Notes", diff.notes),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def as_json(diff: Comparison) -> dict[str, Any]:
    """The fields are in docs/diff.md."""

    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        """The distance of two doubles can overflow, which JSON cannot say."""
        return {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in fields}

    return {"identical": diff.identical} | dataclasses.asdict(diff, dict_factory=finite)


def summary(diff: Comparison) -> Iterator[str]:
    """The findings that come first."""
    extent = counted(len(diff.compared), "tensor")
    extent += f" over {counted(len(diff.steps), 'step')}" if _has_steps(diff) else ""
    if diff.identical:
        yield f"Identical: {extent}."
        return
    if not diff.compared:
        yield "Different: nothing pairs up."
        return
    if not diff.tensors:
        why = "some inputs differ" if diff.inputs else "not everything pairs up"
        yield f"Different: {why}, though the bits agree in {extent}."
        return
    first = diff.tensors[0]
    others = sum(tensor.step == first.step for tensor in diff.tensors) - 1
    yield f"Different: {len(diff.tensors):,} of {extent}."
    yield f"First{_at(first.step)}: {first.name}" + (f" and {others:,} more." if others else ".")
    if first.distances:
        yield from _details(first.name, first.distances[0])
    if not first.distances or first.distances[0].step != first.step:
        yield f"  Step {first.step} has only digests: record with full_every=1 to see its values."
    if diff.inputs is not None:
        yield _blame(diff)
    if diff.growth:
        yield f"{_CALLS[diff.growth.kind]}: {diff.growth.reason}."


def rows(diff: Comparison, tensors: list[TensorDiff]) -> list[tuple[str, ...]]:
    """The headings, then each tensor at the last step at which its values were seen to differ."""
    whole = [_COLUMNS, *map(_row, tensors)]
    return whole if _has_steps(diff) else [(name, *rest) for name, _, _, *rest in whole]


def _has_steps(diff: Comparison) -> bool:
    return any(step is not None for step in diff.steps)


def _row(tensor: TensorDiff) -> tuple[str, ...]:
    start = tensor.name, _number(tensor.step)
    if not tensor.distances:
        return *start, "-", "digests", "-", "-", "-", "-"
    last = tensor.distances[-1]
    return (
        *start,
        _number(last.step),
        _share(last),
        "NaN" if last.nans else f"{last.max_ulp:,}",
        f"{last.max_abs:.2g}",
        f"{last.bias:+.2g}",
        tensor.growth.kind if tensor.growth else "-",
    )


def pattern_lines(tensors: list[TensorDiff]) -> list[str]:
    """A line for each pattern."""
    return [f"{t.name}{_during(x.steps)}: {x.text}" for t in tensors for x in t.patterns]


def input_lines(diff: Comparison) -> list[str]:
    """A line for each input that differs."""
    return [f"{cause.name}, first{_at(cause.step)}: {cause.text}" for cause in diff.inputs or ()]


def unpaired_lines(diff: Comparison) -> list[str]:
    """A line for each step and tensor that has no partner."""
    return [
        f"{_steps(x.steps) if x.name is None else x.name + _during(x.steps)}: {x.reason}"
        for x in diff.unpaired
    ]


def _details(name: str, distance: Distance) -> Iterator[str]:
    nans = f", {distance.nans:,} NaN against a number" if distance.nans else ""
    yield (
        f"  {name}{_at(distance.step)}: {_share(distance)} of {distance.elements:,} elements, "
        f"up to {distance.max_ulp:,} ULP and {distance.max_abs:.3g} apart{nans}; "
        f"B - A is {distance.bias:+.3g} on average"
    )
    yield _element("first", distance.first)
    if distance.worst != distance.first:
        yield _element("worst", distance.worst)


def _element(label: str, element: Element) -> str:
    return f"  {label} {list(element.index)}: A {element.a}, B {element.b}"


def _blame(diff: Comparison) -> str:
    if cause := diff.cause:
        return f"The kernel was given something else: {cause.name} differs{_at(cause.step)}."
    if any(entry.name is None for entry in diff.unpaired):
        return "Up to there, the inputs are the same at the steps that both traces have."
    return "Up to there, the inputs are the same: the kernel computes differently."


def _share(distance: Distance) -> str:
    share = distance.differing / distance.elements
    percent = f"{100 * share:.3g}" if share == 1 or share < 0.999 else ">99.9"
    return f"{distance.differing:,} ({percent}%)"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(name), *rest] for name, *rest in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in cells
    ]


def _titled(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in lines)] if lines else []


def _number(step: Number) -> str:
    return "-" if step is None else str(step)


def _at(step: Number) -> str:
    return "" if step is None else f" at step {step}"


def _during(steps: list[Number]) -> str:
    return "" if steps == [None] else f", {_steps(steps)}"


def _steps(steps: list[Number]) -> str:
    names = ["without a number" if step is None else str(step) for step in steps]
    if len(names) > 4:
        return f"{len(names):,} steps from {names[0]} to {names[-1]}"
    return f"step{'s' * (len(names) > 1)} {', '.join(names)}"
