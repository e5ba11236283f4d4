"""A trace says why it stopped and what may make its bits differ, even on a full disk."""

import errno
from pathlib import Path

import numpy as np
import pytest

from parity.cli import main
from parity.diff import diff
from parity.identify import record_reduction
from parity.trace.reader import open_trace
from tests.damage import rewritten
from tests.helpers import check_json
from tests.test_check import SHORT
from tests.test_cli_errors import refusal

NAMES = ["folder", "file.safetensors"]


@pytest.fixture
def limit_files(monkeypatch):
    """From the call on, a new file of more than so many bytes does not fit."""
    write_bytes = Path.write_bytes

    def limit(most):
        def write(path, data):
            if write_bytes(path, data[:most]) < len(data):
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "write_bytes", write)

    return limit


@pytest.mark.parametrize("name", NAMES)
def test_the_verdict_says_why_a_recording_stopped(tmp_path, capsys, name):
    assert rewritten(SHORT, tmp_path / name, length=3).close("a sparse gradient")
    status, (result,) = check_json(capsys, tmp_path)
    assert (status, result["steps"], result["stopped"]) == (0, 3, "a sparse gradient")
    assert result["notes"] == ["the recording stopped early: a sparse gradient"]
    assert "B stopped early: a sparse gradient" in diff(SHORT, tmp_path / name).notes
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_that_stopped_before_its_first_step(tmp_path, capsys, name):
    rewritten(SHORT, tmp_path / name, length=0).close("a sparse gradient")
    for command in ["check"], ["identify"], ["diff", SHORT]:
        assert "first step: a sparse gradient" in refusal(capsys, *command, tmp_path / name)


def test_a_full_disk_leaves_the_parts_before(tmp_path, monkeypatch, limit_files, capsys):
    monkeypatch.setattr("parity.trace.writer.PART_STEPS", 4)
    (part,) = open_trace(SHORT).parts
    writer = rewritten(SHORT, tmp_path / "t", length=8)
    limit_files(0)
    with pytest.raises(OSError, match="No space"):
        writer.append(part.options, list(part.steps())[8])
    reason = writer.close("the disk is full")
    assert reason.startswith("the disk is full; steps from 4 on could not be written")
    status, (result,) = check_json(capsys, tmp_path / "t")
    assert (status, result["steps"], result["stopped"]) == (0, 4, reason)


@pytest.mark.parametrize("name", NAMES)
def test_closing_keeps_the_steps_that_fit(tmp_path, limit_files, name):
    writer = rewritten(SHORT, tmp_path / name)
    limit_files(SHORT.stat().st_size * 3 // 4)
    assert writer.close().startswith("steps from 6 on could not be written")
    assert main(["check", str(tmp_path / name)]) == 0
    assert not list(tmp_path.rglob(".*"))


def test_a_trace_for_identify_is_whole_or_absent(tmp_path, limit_files):
    limit_files(20_000)
    x = np.ones(10_000, np.float32)
    with pytest.raises(OSError, match="No space"):
        record_reduction(tmp_path / "t.safetensors", "sum", x, x.sum())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("wrong", "unverified", "status", "verdict", "is_named"),
    [
        (None, True, 0, "exact", False),
        (3, True, 1, "FAIL", False),
        (4, True, 2, "unverified", True),
        (5, False, 1, "FAIL", True),
    ],
)
def test_a_caveat_explains_only_later_steps(
    tmp_path, capsys, wrong, unverified, status, verdict, is_named
):
    def edit(step):
        step.digests["0/param"] ^= step.number == wrong
        return step

    writer = rewritten(SHORT, tmp_path / "t", edit)
    writer.caveat(4, "a hook", unverified=unverified)
    writer.caveat(6, "a hook", unverified=unverified)
    writer.close()
    found, (result,) = check_json(capsys, tmp_path / "t")
    assert (found, result["verdict"]) == (status, verdict)
    assert result["notes"] == ["known cause, from step 4: a hook"] * is_named
