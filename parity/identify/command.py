"""The options of `parity identify`."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from parity.commands import add_command


def register(commands: Any) -> None:
    """Add the command to argparse's subparsers."""
    about = "find the known variants of a kernel that reproduce a trace's bits"
    parser = add_command(commands, "identify", about, _run)
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a file, or a folder of parts")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _run(arguments: argparse.Namespace) -> int:
    from parity.identify.search import identify

    findings = identify(arguments.trace)
    if arguments.json:
        print(json.dumps({"findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        print(*findings, sep="\n\n")
    return int(not all(finding.fits for finding in findings))
