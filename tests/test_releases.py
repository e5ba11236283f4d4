"""`parity check --live` across releases, whose oracles are stood in for by edited goldens."""

import json

import pytest

from parity.cli import main
from parity.errors import InputError
from parity.goldens import path_of
from parity.verdict import Result, Verdict
from tests.helpers import edited_copy
from tests.test_check import flip
from tests.test_pages import Page

SGD, ADAM = "torch/sgd-float32-sizes", "torch/adam-float32-sizes"
EDITS = {
    "old": lambda *_: None,
    "new": flip("digests", (5, 0)),
    "garbled": flip("digests", (5, 1)),
    "reseeded": flip("input/0", 0),
}


@pytest.fixture
def run(monkeypatch, capsys):
    def record(cases, folder, python, replace):
        if python == "broken":
            raise InputError("broken has no torch")
        if python == "crashing":
            raise RuntimeError("a bug")
        cases = [case for case in cases if (python, case.name) != ("lacking", SGD)]
        for case in cases:
            path_of(case, folder).parent.mkdir(parents=True, exist_ok=True)
            edit = EDITS.get(python if case.name == SGD else "old", EDITS["old"])
            edited_copy(path_of(case), path_of(case, folder), edit)
        return cases

    def command(*pythons, flags=(), verdict=Verdict.EXACT, defect=None, skipped=()):
        def replay(paths):
            fields = {"provenance": {"torch": "2"}, "defects": {defect: ""} if defect else {}}
            fields["skipped"] = dict.fromkeys(skipped, "")
            kernels = {name: path.name.partition("-")[0] for name, path in paths.items()}
            return [Result(x, kernels[x], "float32", [], verdict, **fields) for x in paths]

        monkeypatch.setattr("parity.releases.command.replay", replay)
        interpreters = [f"--python={python}" for python in pythons]
        status = main(["check", "--live", "-k", SGD, "-k", ADAM, *interpreters, *flags])
        return status, "".join(capsys.readouterr())

    monkeypatch.setattr("parity.releases.command.record_cases", record)
    return command


@pytest.mark.parametrize(
    ("pythons", "status", "text"),
    [
        (["old", "old"], 0, "sgd: the same bits, in 1 case"),
        (["old", "old", "new", "new"], 1, "sgd: first changed in torch 2 (#3), in 1 of 1 case"),
        (["old", "new", "old"], 1, "sgd: first changed in torch 2 (#2)"),
        (
            ["old", "lacking", "new"],
            1,
            "(#1) (A) against torch 2 (#3) (B): from step 5, in 0/param",
        ),
        (["lacking", "old", "old"], 0, "sgd: the same bits"),
        (["old", "old", "lacking"], 125, "sgd: 1 of 1 case could not be compared"),
        (["lacking", "lacking"], 125, "sgd: 1 of 1 case could not be compared"),
        (["old", "reseeded"], 125, "0/grad differs at step 0"),
        (["old", "broken"], 125, "parity: broken has no torch"),
        (["broken", "old"], 128, "parity: broken has no torch"),
        (["old", "crashing"], 128, "RuntimeError: a bug"),
    ],
)
def test_the_exit_status_is_gits(run, pythons, status, text):
    found, shown = run(*pythons)
    assert (found, text in shown) == (status, True), shown
    assert "adam: first changed" not in shown


@pytest.mark.parametrize("flags", [["-k", "lion"], ["--html", "."], ["some-trace"]])
def test_bad_usage_stops_a_bisection(run, flags):
    status, shown = run("old", "old", flags=flags)
    assert (status, shown.count("\n")) == (128, 1)


@pytest.mark.parametrize("defect", ["adagrad-half-scalars", "sgd-skips-half-blocks"])
def test_no_verdict_hides_a_change_or_makes_one(run, defect):
    assert run("old", "new", verdict=Verdict.DEFECT, defect=defect)[0] == 1
    status, shown = run("old", "old", verdict=Verdict.FAIL)
    assert (status, "does not reproduce 4 of the recordings" in shown) == (0, True)


def test_only_what_a_verdict_calls_garbage_is_passed_over(run):
    defect = {"verdict": Verdict.DEFECT, "defect": "sgd-skips-half-blocks"}
    assert run("old", "garbled", **defect, skipped=["1/momentum_buffer"])[0] == 1
    status, shown = run("old", "garbled", **defect, skipped=["0/momentum_buffer"])
    assert (status, "uninitialised memory: 0/momentum_buffer" in shown) == (0, True)


def test_json_and_the_page(run, tmp_path):
    _, shown = run("old", "old", "new", flags=["--json", f"--html={tmp_path / 'page.html'}"])
    document = json.loads(shown)
    assert document["first_changed"] == {"sgd": 2, "adam": None}
    assert [release["python"] for release in document["releases"]] == ["old", "old", "new"]
    (recordings,) = [case["recordings"] for case in document["cases"] if case["name"] == SGD]
    assert [x["bits"] for x in recordings] == [None, "same", "changed"]
    assert (recordings[2]["diff"]["tensors"][0]["step"], recordings[2]["result"]["name"]) == (
        5,
        SGD,
    )
    text = Page(tmp_path / "page.html").text
    assert ("CHANGED; exact" in text, "First at step 5" in text) == (True, True)
