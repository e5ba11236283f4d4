"""The suite says what it leaves to `--full`."""

import subprocess
import sys
from pathlib import Path

import pytest

SWEEPS = """
import pytest

def test_cheap(): pass

@pytest.mark.full
def test_slow(): pass

@pytest.mark.full(but=["a*"])
@pytest.mark.parametrize("x", ["a1", "a2", "b1"])
def test_sweep(x): pass
"""


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        (SWEEPS, ["-n1"], "--full would add 2 tests\n3 passed"),
        (SWEEPS, ["--full"], "5 passed"),
        (SWEEPS, ["--full", "-m", "full"], "2 passed"),
        (SWEEPS, ["test_sweeps.py::test_slow"], "1 passed"),
        (SWEEPS.replace("a*", "c*"), [], "test_sweep has no parameters like 'c*'"),
    ],
    ids=["default", "full", "only-full", "named", "stale-pattern"],
)
def test_what_runs(tmp_path, source, arguments, expected):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("full.py").read_text())
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = full")
    (tmp_path / "test_sweeps.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-pxdist.plugin"]
    done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert expected in done.stdout, done.stdout + done.stderr
