"""`parity check --live` with several interpreters. Its exit status is for `git bisect run`."""

import argparse
import dataclasses
import itertools
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from parity import goldens, report
from parity.check.command import replay
from parity.commands.shared import chosen, record_cases
from parity.errors import InputError
from parity.kernels.case import Case
from parity.releases import changes, show

# git skips a commit at 125, and stops from 128. Any other error, 2 too, would blame the commit.
SAME, CHANGED, UNTESTABLE, BROKEN = 0, 1, 125, 128


class _UntestableError(InputError):
    """An interpreter after the first cannot record."""


def run(arguments: argparse.Namespace, prepare: Callable[[argparse.Namespace], None]) -> int:
    """`prepare` refuses bad usage."""
    try:
        prepare(arguments)
        return _compare(arguments)
    except (InputError, OSError) as error:
        report.print_error(error)
        return UNTESTABLE if isinstance(error, _UntestableError) else BROKEN
    except Exception:
        traceback.print_exc()
        return BROKEN


def _compare(arguments: argparse.Namespace) -> int:
    cases = chosen(lambda case: not case.unverified, arguments.match or "cpu", arguments.filters)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [
            _record(cases, Path(scratch, str(index)), python, is_first=index == 0)
            for index, python in enumerate(arguments.python)
        ]
        every = itertools.chain.from_iterable(each.values() for each in paths)
        results = {result.name: result for result in replay({str(x): x for x in every})}
        recorded = [
            {name: (x, dataclasses.replace(results[str(x)], name=name)) for name, x in each.items()}
            for each in paths
        ]
        found = changes.find(cases, arguments.python, recorded)
    (show.print_json if arguments.json else show.print_table)(found)
    if arguments.html:
        from parity.pages.releases import write

        write(arguments.html, found)
    if changes.earliest(found.rows, "changed") is not None:
        return CHANGED
    return SAME if found.is_same else UNTESTABLE


def _record(cases: list[Case], folder: Path, python: str, is_first: bool) -> dict[str, Path]:
    try:
        recorded = record_cases(cases, folder, python, replace=False)
    except InputError as error:
        raise (error if is_first else _UntestableError(error)) from None
    return {case.name: goldens.path_of(case, folder) for case in recorded}
