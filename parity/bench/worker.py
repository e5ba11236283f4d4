"""A side's process. It answers each line of JSON with another."""

import importlib
import importlib.util
import json
import os
import platform
import statistics
import sys
import time
import timeit
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_QUIET_SECONDS = 0.01
_MOST_WAITS = 100


class Runner(NamedTuple):
    """Attributes:
    call: Does the work once, and waits for the device.
    tensors: By name, the dtype and the bits of the state and the last results.
    facts: What building it showed.
    """

    call: Callable[[], None]
    tensors: Callable[[], dict[str, Callable[[], tuple[str, Any]]]]
    facts: dict[str, Any]


class _Requests:
    def __init__(self, module: str) -> None:
        self._module = f"parity.bench.{module}"
        self._runners: dict[str, Runner] = {}

    def libraries(self) -> list[str]:
        modules = {"torch": "torch", "fbgemm": "fbgemm_gpu"}
        return [name for name, module in modules.items() if importlib.util.find_spec(module)]

    def start(self, **settings: Any) -> dict[str, Any]:
        self._side = importlib.import_module(self._module)
        return {"python": platform.python_version()} | self._side.start(**settings)

    def build(self, side: str, workload: dict[str, Any], inputs: str, **settings: Any) -> Any:
        import numpy as np

        from parity.bench.catalogue import decode

        with np.load(inputs) as arrays:
            runner = self._side.build(side, decode(workload), dict(arrays), **settings)
        self._runners[side] = runner
        return runner.facts

    def time_calls(self, side: str, calls: int) -> float:
        return median_seconds(self._runners[side].call, calls)

    def digests(self, side: str) -> dict[str, int]:
        from parity.trace.format import digest

        return {name: digest(*read()) for name, read in self._runners[side].tensors().items()}

    def save(self, side: str, name: str, path: str) -> str:
        import numpy as np

        dtype, bits = self._runners[side].tensors()[name]()
        np.save(Path(path), bits)
        return dtype

    def drop(self) -> None:
        self._runners.clear()
        self._side.release()


def median_seconds(call: Callable[[], None], calls: int) -> float:
    """The median, since the first call finds the caches cold and the threads asleep."""
    return statistics.median(timeit.repeat(call, number=1, repeat=calls))


def main(module: str) -> None:
    """Serve requests for the sides that `module` builds, until the input ends."""
    # What libraries print must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = _Requests(module)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"value": getattr(requests, name)(**arguments)}
        except Exception as error:
            answer = {"error": traceback.format_exception_only(error)[0].splitlines()[0]}
        _wait_until_idle()
        print(json.dumps(answer), file=answers, flush=True)


def _wait_until_idle() -> None:
    """Thread pools spin after their work, which would cost the next side a core.

    Forbidding them to spin would slow this side's own short calls.
    """
    for _ in range(_MOST_WAITS):
        before = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - before < _QUIET_SECONDS / 10:
            return
