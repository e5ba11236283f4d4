from parity.cases import CASES
from parity.goldens import GOLDEN, path_of
from parity.trace.reader import find_traces, open_trace
from tests.helpers import check_json

RECORDED = [case for case in CASES.values() if not case.unverified]
DEFECTS = {
    "torch/sgd-float32-first-overflows": ["sgd-uninitialised-momentum"],
    "fbgemm/rowwise_adagrad-float32-ignored-decay": ["fbgemm-ignores-decay"],
    "fbgemm/rowwise_adagrad-float32-ignored-max-norm": ["fbgemm-ignores-max-norm"],
    "fbgemm/rowwise_adagrad-float32-stale-max-counter": ["fbgemm-stale-max-counter"],
}


def assert_expected_verdicts(status, results, defects=DEFECTS):
    assert [result for result in results if result["verdict"] == "FAIL"] == []
    assert status == 0
    assert {r["name"]: list(r["defects"]) for r in results if r["defects"]} == defects
    for result in results:
        case = CASES[result["name"]]
        assert (result["verdict"] == "unverified") == bool(case.unverified)
        assert not result["needs"] or case.label in ("tiny", "silent"), result


def test_the_goldens_replay(capsys):
    status, results = check_json(capsys)
    assert len(results) == len(CASES)
    assert_expected_verdicts(status, results)


def test_the_goldens_replay_on_the_hardwares_instructions(capsys, everything_native):
    assert_expected_verdicts(*check_json(capsys))


def test_each_case_has_a_golden_from_the_pinned_release():
    assert set(find_traces(GOLDEN)) == {path_of(case) for case in RECORDED}
    for case in RECORDED:
        (part,) = open_trace(path_of(case)).parts
        assert part.provenance[case.library].startswith(
            {"torch": "2.14.1", "fbgemm": "1.8.0"}[case.library]
        )
        assert part.provenance["instruction_set"] == "AVX2"
        assert (part.kernel, part.length) == (case.kernel, case.steps)


def test_the_goldens_stay_small():
    assert sum(path.stat().st_size for path in GOLDEN.rglob("*")) < 15e6
