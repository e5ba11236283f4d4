"""Choosing, recording and replaying cases, for the commands that do so."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from parity import goldens
from parity.builds import MATCHES
from parity.commands import add_filter
from parity.errors import InputError
from parity.kernels import CASES
from parity.kernels.case import Case


def add_filters(parser: argparse.ArgumentParser) -> None:
    """`-k` and `--match`."""
    add_filter(parser, "cases or traces")
    parser.add_argument(
        "--match", choices=MATCHES, help="only this build's cases; oracles take cpu by default"
    )


def chosen(keep: Callable[[Case], bool], match: str | None, filters: list[str]) -> list[Case]:
    """The cases that pass all three."""
    names = [name for name, case in CASES.items() if keep(case) and match in (None, case.match)]
    return [CASES[name] for name in matching(names, filters)]


def matching(names: list[str], filters: list[str]) -> list[str]:
    """The names that contain a filter's text. Each filter must match some."""
    for text in filters:
        if not any(text in name for name in names):
            raise InputError(f"-k {text!r} matches nothing; names look like {names[0]}")
    return [name for name in names if not filters or any(text in name for text in filters)]


def record_cases(cases: list[Case], folder: Path, python: str | None, replace: bool) -> list[Case]:
    """See `goldens.record_goldens`."""
    with progress_bar("recording", len(cases)) as advance:
        return goldens.record_goldens(cases, folder, python or sys.executable, replace, advance)


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives what advances it. Only a terminal shows it."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)
        yield lambda: progress.advance(task)
