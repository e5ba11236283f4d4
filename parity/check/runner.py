"""Checks many traces, in several processes."""

import collections
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from parity.trace.reader import Trace, open_trace
from parity.verdict import Result
from parity.workers import worker_count

_FEWEST_TO_SHARE = 8


def check_all(paths: dict[str, Path], done: Callable[[], None]) -> list[Result]:
    """The results in order. A trace that cannot be opened is reported before any is replayed."""
    traces = {name: open_trace(path) for name, path in paths.items()}
    results = {}
    if len(traces) < _FEWEST_TO_SHARE or worker_count() == 1:
        for name, trace in traces.items():
            results[name] = _check(name, trace)
            done()
        return list(results.values())

    # The time goes to compiling, and traces of one kernel share compiled programs.
    groups: dict[str, dict[str, Trace]] = collections.defaultdict(dict)
    for name, trace in traces.items():
        first = trace.parts[0]
        groups[f"{first.kernel} {first.provenance.get('device')}"][name] = trace
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(worker_count(), context, initializer=_share_the_gpu)
    try:
        largest_first = sorted(groups.values(), key=len, reverse=True)
        for future in as_completed([pool.submit(_check_group, group) for group in largest_first]):
            for result in future.result():
                results[result.name] = result
                done()
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[name] for name in traces]


def _share_the_gpu() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _check_group(traces: dict[str, Trace]) -> list[Result]:
    return [_check(name, trace) for name, trace in traces.items()]


def _check(name: str, trace: Trace) -> Result:
    from parity.check.traces import check_trace

    return check_trace(name, trace)
