"""Starts an oracle in its own process, under any interpreter that has torch."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from parity.errors import InputError

DONE, REFUSED = "parity-recorded", "parity-refused: "

_PINNED = {"ATEN_CPU_CAPABILITY": "avx2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}
# Putting our folder on the other interpreter's path would bring our NumPy and torch along.
_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("parity", sys.argv[1])
sys.modules["parity"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["parity"])
from parity.oracles.main import main
main(sys.argv[2], sys.argv[3:])
"""


def run_oracle(python: str, names: Sequence[str], folder: Path, done: Callable[[], None]) -> None:
    """Record each named case below `folder`, and call `done` after each."""
    package = Path(__file__).parent.parent / "__init__.py"
    command = [python, "-c", _BOOTSTRAP, str(package), str(folder), *names]
    finished = 0
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            oracle = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | _PINNED
            )
        except OSError as error:
            raise InputError(f"cannot run {python}: {error.strerror}") from None
        with oracle:
            for line in oracle.stdout or ():
                if line.startswith(REFUSED):
                    raise InputError(f"{python} {line.removeprefix(REFUSED).strip()}")
                if line.startswith(DONE):
                    finished += 1
                    done()
        if finished < len(names):
            log.seek(0)
            lines = log.read().strip().splitlines() or [f"exit status {oracle.returncode}"]
            raise InputError(f"{python} failed to record {names[finished]}: {lines[-1]}")
