"""`parity collect`: records, replays and measures on a GPU machine, into one archive."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity import goldens, report
from parity.bench.catalogue import ENTRIES
from parity.builds import MATCHES
from parity.commands import add_command, add_filter
from parity.errors import InputError
from parity.kernels import CASES
from parity.kernels.case import Case

_CHECKOUT = Path(__file__).parent.parent
_BENCHMARKS = ["dense/adamw-f32", "reduce/sum"]
_PARITY = [sys.executable, "-m", "parity"]
_SECONDS = 450
_LARGEST_BYTES = 16_000_000

Stage = tuple[str, list[str]]


def register(commands: Any) -> None:
    """Add the command."""
    about = "on a GPU machine: record its goldens, replay all goldens, and run the benchmarks"
    parser = add_command(commands, "collect", about, _collect)
    parser.add_argument("archive", type=Path, help="the .tar.xz file to write")
    parser.add_argument("--match", choices=MATCHES, default="cuda", help="this machine's torch")
    add_filter(parser, "cases")
    parser.add_argument(
        "--benchmarks", nargs="*", default=_BENCHMARKS, metavar="TEXT",
        help="other workloads of parity bench, as its -k takes them, or none",
    )  # fmt: skip
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help="when to stop, and keep what is done"
    )


def _collect(arguments: argparse.Namespace) -> int:
    archive: Path = arguments.archive
    if archive.exists() or not archive.parent.is_dir():
        raise InputError(f"{archive}: {'exists' if archive.exists() else 'no such folder'}")
    for text in arguments.benchmarks:
        if not any(text in name for name in ENTRIES):
            raise InputError(f"--benchmarks {text!r} matches nothing in parity bench --list")
    deadline = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        outcomes = [_run(stage, folder, deadline) for stage in _stages(arguments, folder)]
        (folder / "summary.json").write_text(json.dumps(outcomes, indent=2))
        with tarfile.open(archive, "x:xz") as file:
            for entry in sorted(folder.iterdir()):
                file.add(entry, entry.name)
    size = archive.stat().st_size
    print(f"{report.printable(str(archive))}: {size / 1e6:.1f} MB")
    if size >= _LARGEST_BYTES:
        raise InputError(f"{archive} is whole, but exceeds {_LARGEST_BYTES // 10**6} MB")
    statuses = {outcome["status"] for outcome in outcomes}
    return max(statuses) if statuses <= {0, 1} else 2


def _stages(arguments: argparse.Namespace, folder: Path) -> Iterator[Stage]:
    cases = [
        case
        for name, case in CASES.items()
        if case.has_golden and any(text in name for text in arguments.filters or [""])
    ]
    ours = [case for case in cases if (case.match, case.library) == (arguments.match, "torch")]
    if not ours:
        raise InputError(f"-k matches no case of --match {arguments.match}")
    fresh = folder / "golden"
    # Apart, since compiling is likelier to fail, and a failure loses the whole recording.
    for name, is_compiled in ("record-eager", False), ("record-inductor", True):
        if chosen := [case for case in ours if ("inductor" in case.label) == is_compiled]:
            record = ["record", "--match", arguments.match, "--out", str(fresh)]
            yield name, _PARITY + record + _filters(chosen)
    if fresh.is_dir():
        yield "replay-recorded", [*_PARITY, "check", "--json", str(fresh)]
    if stored := [case for case in cases if goldens.path_of(case).exists()]:
        yield "replay-stored", [*_PARITY, "check", "--json", *_filters(stored)]
    yield "backend", [sys.executable, "-c", "import jax; jax.print_environment_info()"]
    for text in dict.fromkeys(arguments.benchmarks):
        yield f"bench-{text.replace('/', '-')}", [*_PARITY, "bench", "--json", f"-k{text}"]


def _filters(cases: list[Case]) -> list[str]:
    return [f"-k{case.name}" for case in cases]


def _run(stage: Stage, folder: Path, deadline: float) -> dict[str, Any]:
    """A stage has a process of its own, so that a crash or a hang costs only that stage."""
    (name, command), start = stage, time.monotonic()
    paths = os.pathsep.join(filter(None, [str(_CHECKOUT), os.environ.get("PYTHONPATH")]))
    settings = {
        "PYTHONPATH": paths,
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    output, log = (
        folder / f"{name}.{'json' if '--json' in command else 'txt'}",
        folder / f"{name}.log",
    )
    status: int | str
    with output.open("w") as stdout, log.open("w") as stderr:
        process = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, env=os.environ | settings, process_group=0
        )
        try:
            status = process.wait(max(0, deadline - start))
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    outcome = {"stage": name, "status": status, "seconds": round(time.monotonic() - start)}
    if output.suffix == ".json" and status in (0, 1) and output.stat().st_size:
        outcome["verdicts"] = json.loads(output.read_text())["summary"]
    elif isinstance(status, int) and status:
        outcome["error"] = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]
    print(
        report.printable(", ".join(f"{key} {value}" for key, value in outcome.items())), flush=True
    )
    return outcome
