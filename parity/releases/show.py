"""Shows the changes between releases as a table or as JSON."""

import dataclasses
import json
from collections.abc import Iterator

from rich.table import Column
from rich.text import Text

from parity import report
from parity.diff import text
from parity.releases.changes import Changes, Recording, Row, earliest
from parity.verdict import Verdict


def print_table(changes: Changes) -> None:
    """A row for each case and a column for each release, then a line for each kernel."""
    labels = ["case", *(report.printable(release.label) for release in changes.releases)]
    table = report.new_table(*(Column(label, overflow="fold") for label in labels))
    for row in changes.rows:
        cells = (Text(cell(x), "bold red" if x and x.diff else "") for x in row.recordings)
        table.add_row(row.name, *cells)
    report.print_with(table, list(remarks(changes)), list(conclusions(changes)))


def print_json(changes: Changes) -> None:
    """The fields are in docs/parity.md."""

    def entry(recording: Recording | None) -> dict[str, object] | None:
        if recording is None:
            return None
        return {
            "bits": recording.bits,
            "passed_over": recording.passed_over,
            "result": dataclasses.asdict(recording.result),
            "diff": recording.diff and text.as_json(recording.diff),
        }

    document = {
        "releases": [dataclasses.asdict(release) for release in changes.releases],
        "first_changed": {k: earliest(rows, "changed") for k, rows in changes.by_kernel().items()},
        "cases": [
            {"name": row.name, "kernel": row.kernel, "recordings": [*map(entry, row.recordings)]}
            for row in changes.rows
        ],
    }
    print(json.dumps(document, indent=2))


def cell(recording: Recording | None) -> str:
    """How the bits compare with those before, and refimpl's verdict."""
    if recording is None:
        return "-"
    verdict = report.verdict_text(recording.result)
    bits = "CHANGED" if recording.bits == "changed" else recording.bits
    return f"{bits}; {verdict}" if bits else verdict


def remarks(changes: Changes) -> Iterator[str]:
    """Where each case that differs does so first, and what was passed over."""
    for row in changes.rows:
        if names := dict.fromkeys(name for x in row.recordings if x for name in x.passed_over):
            yield f"{row.name}: passed over as uninitialised memory: {', '.join(names)}"
        for found in (x.diff for x in row.recordings if x and x.diff):
            if cause := found.cause:
                what = f"{cause.name} differs at step {cause.step}: {cause.text}"
            elif found.tensors:
                first = found.tensors[0]
                patterns = first.patterns[0].text if first.patterns else ""
                what = "; ".join(
                    filter(None, (f"from step {first.step}, in {first.name}", patterns))
                )
            else:
                what = text.unpaired_lines(found)[0]
            yield f"{row.name}, {found.a} (A) against {found.b} (B): {what}"


def conclusions(changes: Changes) -> Iterator[str]:
    """A line for each kernel."""
    for kernel, rows in changes.by_kernel().items():
        yield f"{kernel}: {_conclusion(rows, changes)}"
    recordings = (x for row in changes.rows for x in row.recordings if x)
    if failed := sum(x.result.verdict == Verdict.FAIL for x in recordings):
        yield f"refimpl does not reproduce {failed} of the recordings; that sets no exit status"


def _conclusion(rows: list[Row], changes: Changes) -> str:
    total = f"{len(rows)} case{'s' * (len(rows) > 1)}"
    if (first := earliest(rows, "changed")) is not None:
        count = sum(row.first("changed") == first for row in rows)
        return f"first changed in {changes.releases[first].label}, in {count} of {total}"
    same = sum(row.is_same for row in rows)
    if same == len(rows):
        return f"the same bits, in {total}"
    return f"{len(rows) - same} of {total} could not be compared"
