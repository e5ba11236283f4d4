"""`parity record`."""

import argparse
from pathlib import Path
from typing import Any

from parity import goldens, report
from parity.commands import add_command
from parity.commands.shared import add_filters, chosen, record_cases
from parity.errors import InputError


def register(commands: Any) -> None:
    """Add the command to the parser's."""
    about = "write goldens from the real kernels"
    parser = add_command(commands, "record", about, _run)
    add_filters(parser)
    parser.add_argument("--python", metavar="PATH", help="the interpreter that has the oracles")
    parser.add_argument(
        "--out", type=Path, default=goldens.GOLDEN, metavar="DIR", help="another folder"
    )
    parser.add_argument("--force", action="store_true", help="replace goldens that exist")


def _run(arguments: argparse.Namespace) -> int:
    cases = chosen(lambda case: case.has_golden, arguments.match or "cpu", arguments.filters)
    cases = record_cases(cases, arguments.out, arguments.python, arguments.force)
    if not cases:
        raise InputError("nothing was recorded: this release cannot run any of the chosen cases")
    print(f"recorded {len(cases)} in {report.printable(str(arguments.out))}")
    return 0
