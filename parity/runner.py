"""Checks many traces, with a process for each upstream library."""

import contextlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from parity.builds import library_of
from parity.trace.reader import Trace, open_trace
from parity.verdict import Result


def check_all(paths: dict[str, Path], done: Callable[[], None]) -> list[Result]:
    """The results in order. A trace that cannot be opened is reported before any is replayed."""
    traces = {name: open_trace(path) for name, path in paths.items()}
    libraries = {name: library_of(trace.parts[0].provenance) for name, trace in traces.items()}
    if len(set(libraries.values())) < 2:
        results = []
        for name, trace in traces.items():
            results.append(_check(name, trace))
            done()
        return results

    # The time goes to compiling, and traces of one library share compiled programs.
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {library: ProcessPoolExecutor(1, context) for library in set(libraries.values())}
        for worker in workers.values():
            stack.callback(worker.shutdown, cancel_futures=True)
        futures = [workers[libraries[name]].submit(_check, name, traces[name]) for name in traces]
        for future in as_completed(futures):
            future.result()
            done()
        return [future.result() for future in futures]


def _check(name: str, trace: Trace) -> Result:
    from parity.check import check_trace

    return check_trace(name, trace)
