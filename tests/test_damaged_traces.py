"""No damaged trace passes, and no defect excuses a bit that its model does not give."""

import dataclasses
import shutil
import zlib

import numpy as np
import pytest

from parity.check.traces import check_trace
from parity.cli import main
from parity.goldens import GOLDEN
from parity.kernels import CASES
from parity.trace.reader import open_trace
from parity.verdict import Verdict
from tests import damage
from tests.helpers import check_json, edited_copy
from tests.test_check import SHORT, flip
from tests.test_cli_errors import refusal
from tests.test_goldens import DEFECTS

TABLE = GOLDEN / "fbgemm/table_sgd-float32-bad-ids.safetensors"
# With state, with state and results, and without state. None has a checksum.
SOURCES = {
    "optimizer": SHORT,
    "table": TABLE,
    "function": GOLDEN / "fbgemm/permute-float32-repeats.safetensors",
}


def generator(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def in_parts(folder, monkeypatch, has_checksums=True):
    monkeypatch.setattr("parity.trace.writer.PART_STEPS", 4)
    damage.rewritten(SHORT, folder).close()
    for part in [] if has_checksums else folder.iterdir():
        edited_copy(part, part, lambda _, header, __: header.pop("checksum"))
    return folder


def assert_never_passes(harm, whole, tmp_path, seed, times):
    for attempt in range(times):
        copy = tmp_path / f"{attempt}" / whole.name
        copy.parent.mkdir()
        (shutil.copytree if whole.is_dir() else shutil.copy)(whole, copy)
        harm(generator(seed, attempt), copy)
        assert main(["check", str(copy)]) in (1, 2), attempt
        assert main(["diff", str(whole), str(copy)]) in (1, 2), attempt


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("way", damage.OF_ANY_TRACE)
def test_no_damaged_file_passes(tmp_path, way, source):
    assert_never_passes(damage.OF_ANY_TRACE[way], SOURCES[source], tmp_path, (way, source), 3)


@pytest.mark.parametrize("has_checksums", [False, True])
@pytest.mark.parametrize("way", damage.OF_ANY_TRACE | damage.OF_A_FOLDER)
def test_no_damaged_folder_passes(tmp_path, monkeypatch, way, has_checksums):
    whole = in_parts(tmp_path / "whole", monkeypatch, has_checksums)
    harm = (damage.OF_ANY_TRACE | damage.OF_A_FOLDER)[way]
    assert_never_passes(harm, whole, tmp_path, way, 6 if way in damage.OF_A_FOLDER else 2)


@pytest.mark.parametrize("has_checksums", [False, True])
def test_what_is_damaged_above_was_whole(tmp_path, monkeypatch, has_checksums):
    whole = in_parts(tmp_path / "whole", monkeypatch, has_checksums)
    assert len(open_trace(whole).parts) == 3
    assert main(["check", str(whole), *map(str, SOURCES.values())]) == 0
    assert main(["diff", str(whole), str(SHORT)]) == 0


def test_a_checksum_shows_that_the_last_parts_are_gone(tmp_path, monkeypatch, capsys):
    whole = in_parts(tmp_path / "whole", monkeypatch)
    _, middle, last = sorted(whole.iterdir())
    last.unlink()
    edited_copy(middle, middle, lambda _, header, __: header.update(last=True))
    assert "not those that were written" in refusal(capsys, "check", whole)


def test_a_trace_within_a_trace_is_checked_or_refused(tmp_path, monkeypatch, capsys):
    outer = in_parts(tmp_path / "outer", monkeypatch)
    (outer / "deep").mkdir()
    edited_copy(SHORT, outer / "deep/inner.safetensors", flip("digests", (5, 0)))
    edited_copy(SHORT, outer / "model.safetensors", lambda *x: x[2].pop("parity_trace"))
    status, results = check_json(capsys, outer)
    assert (status, [x["verdict"] for x in results]) == (1, ["exact", "FAIL"])
    assert "this trace holds another" in refusal(capsys, "diff", outer, outer)
    assert "this trace holds another" in refusal(capsys, "identify", outer)


def test_a_lookup_that_was_not_recorded_is_in_the_verdict(tmp_path, capsys):
    def without_output(step):
        if step.number != 3:
            return step
        digests = {name: x for name, x in step.digests.items() if name != "output"}
        return dataclasses.replace(step, digests=digests, after={})

    trace = tmp_path / "t.safetensors"
    damage.rewritten(TABLE, trace, without_output, length=5).close()
    status, (result,) = check_json(capsys, trace)
    assert (status, result["skipped"]) == (0, {"output": "not in the trace at 1 of 5 steps"})
    main(["check", str(trace)])
    assert "not compared in full: output" in " ".join(capsys.readouterr().out.split())


def assert_excuses_only_its_own_bits(source, defect, tmp_path):
    """Plants a fault in each output, at the last step that holds it, where none follows from it."""
    whole = check_trace("", open_trace(source))
    assert (whole.verdict, list(whole.defects)) == (Verdict.DEFECT, [defect])
    steps = list(open_trace(source).parts[0].steps())
    for count, name in enumerate(whole.tensors):
        step = next(step for step in reversed(steps) if name in step.after)
        size = step.after[name].size
        # torch 2.13 reads garbage into a half-precision buffer, but not into its first 8 in a step.
        is_garbled = name in whole.skipped and defect == "sgd-skips-half-blocks"
        index = generator(defect, name).integers(8 if is_garbled else size)
        target = tmp_path / f"{count}.safetensors"
        faulty = damage.with_one_wrong_bit(source, target, step.number, name, index)
        result = check_trace("", open_trace(faulty))
        assert (result.verdict, result.mismatch.step) == (Verdict.FAIL, step.number), name


@pytest.mark.parametrize("name", [name for name in DEFECTS if CASES[name].has_golden])
def test_a_defect_excuses_only_its_own_bits(tmp_path, name):
    assert_excuses_only_its_own_bits(GOLDEN / f"{name}.safetensors", DEFECTS[name], tmp_path)
