"""`parity bench`."""

import argparse
import contextlib
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from parity.atomic import replacing
from parity.bench import table_flags, text
from parity.bench.catalogue import ENTRIES
from parity.bench.processes import Workers
from parity.bench.result import Bits
from parity.bench.table_flags import at_least
from parity.commands import add_command, add_filter
from parity.commands.shared import matching
from parity.errors import InputError

_STDOUT = Path("-")
_PLOTS = ".png", ".svg", ".pdf"


def register(commands: Any) -> None:
    """Add the command to the parser's."""
    about = "time refimpl beside PyTorch, FBGEMM and Optax, and check the bits of what was timed"
    parser = add_command(commands, "bench", about, _run)
    add_filter(parser, "workloads")
    parser.add_argument("--list", action="store_true", help="print the names, and run nothing")
    parser.add_argument(
        "--scale", nargs="+", type=at_least(float, 1e-9), default=[1.0], metavar="FACTOR",
        help="multiply the sizes; several factors show how time and memory grow",
    )  # fmt: skip
    parser.add_argument(
        "--rounds", type=at_least(int, 1), default=7, metavar="N", help="timings of each side"
    )
    parser.add_argument("--device", metavar="BACKEND", help="one of JAX's, such as cpu or cuda")
    parser.add_argument(
        "--python", action="append", default=[], metavar="PATH",
        help="the interpreter that has torch or FBGEMM; of several, the first that has it",
    )  # fmt: skip
    parser.add_argument(
        "--threads", type=at_least(int, 1), metavar="N", help="torch's; by default, one a core"
    )
    parser.add_argument(
        "--json", nargs="?", type=Path, const=_STDOUT, metavar="FILE",
        help="print JSON instead of the table, or also write it to a new FILE",
    )  # fmt: skip
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a new .png, .svg or .pdf file")
    table_flags.add_to(parser)


def _run(arguments: argparse.Namespace) -> int:
    entries = table_flags.entries(arguments) or ENTRIES
    names = matching(list(entries), arguments.filters)
    if arguments.list:
        print(*names, sep="\n")
        return 0
    _require_outputs(arguments)
    host, results = _host(), []
    workers = Workers(
        arguments.python or [sys.executable], arguments.device, arguments.threads or host["cores"]
    )
    with contextlib.closing(workers):
        if arguments.python:
            workers.require_torch()
        workers.of("refimpl")
        # The known defects bring JAX along.
        from parity.bench.measure import measure

        for name in names:
            for scale in dict.fromkeys(arguments.scale):
                results.append(measure(entries[name], scale, arguments.rounds, workers))
                print(text.progress(results[-1]), file=sys.stderr)

    machine = host | workers.jax
    if arguments.json == _STDOUT:
        print(text.as_json(machine, results), end="")
    else:
        text.print_table(machine, results)
        if arguments.json:
            with replacing(arguments.json) as unfinished:
                unfinished.write_text(text.as_json(machine, results))
    if arguments.plot:
        from parity.bench import plot

        plot.write(arguments.plot, machine, results)
    if any(result.bits == Bits.FAIL for result in results):
        return 1
    return 2 if any(result.error for result in results) else 0


def _require_outputs(arguments: argparse.Namespace) -> None:
    """Refuse before the work what would fail after it."""
    if arguments.plot and arguments.plot.suffix.lower() not in _PLOTS:
        raise InputError(f"{arguments.plot}: --plot writes {', '.join(_PLOTS)}")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib, which is in refimpl's extra [plots]")
    paths = [path for path in (arguments.json, arguments.plot) if path not in (None, _STDOUT)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--json and --plot name the same file")
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists: name another file, or delete it first")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise InputError(f"{path}: {path.parent} is no folder that can be written to")


def _host() -> dict[str, Any]:
    processor, cores = platform.processor() or platform.machine(), os.cpu_count() or 1
    if sys.platform == "linux":
        models = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor, cores = next(iter(models), processor), len(os.sched_getaffinity(0))
    return {
        "processor": processor,
        "cores": cores,
        "load": os.getloadavg()[0],
        "system": f"{platform.system()} {platform.machine()}",
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }
