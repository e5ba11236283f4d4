"""What the commands share, and `parity record`."""

import argparse
from collections.abc import Callable
from typing import Any


def add_command(
    commands: Any, name: str, about: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    """Add one to argparse's subparsers."""
    parser = commands.add_parser(name, help=about, description=about)
    parser.set_defaults(run=run)
    return parser


def add_filter(parser: argparse.ArgumentParser, what: str) -> None:
    """`-k`, which chooses among `what`."""
    about = f"only {what} whose names contain TEXT; if given several times, any of them"
    parser.add_argument(
        "-k", dest="filters", action="append", default=[], metavar="TEXT", help=about
    )
