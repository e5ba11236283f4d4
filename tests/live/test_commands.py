import json
import subprocess
import sys
from pathlib import Path

import pytest

from parity.cli import main
from parity.kernels import CASES
from tests.helpers import check_json
from tests.live.test_torch import BEFORE_THE_FIXES, HALF_DEFECTS
from tests.test_goldens import DEFECTS, assert_expected_verdicts

EXAMPLE = Path(__file__).parents[2] / "examples/recommender.py"
# A case for each family's driver, and torch 2.13's defects.
SOME = [
    "torch/sgd-bfloat16-sizes",
    "torch/adagrad-float16-long",
    "torch/embedding_bag-float32-by-frequency",
    "torch/norm-float32-special",
    "torch/clip_grad_norm-float32-l2",
    "fbgemm/table_adagrad-float32-plain",
    "fbgemm/permute-float32-repeats",
]


@pytest.mark.full(but=["some"])
@pytest.mark.parametrize("names", [SOME, []], ids=["some", "all"])
def test_check_live_names_the_defects_of_the_installed_torch(capsys, shared_programs, names):
    broken = {
        name: HALF_DEFECTS[case.kernel]
        for name, case in CASES.items()
        if BEFORE_THE_FIXES and case.kernel in HALF_DEFECTS and case.dtype.endswith("16")
        if case.options.get("fused", True)
    }
    if BEFORE_THE_FIXES:
        broken["torch/embedding_bag-float32-by-frequency"] = "bag-wrong-frequency"
    filters = [f"-k{name}" for name in names]
    assert_expected_verdicts(*check_json(capsys, "--live", *filters), DEFECTS | broken)


@pytest.mark.full
def test_across_releases_only_real_changes_count(tmp_path, capsys, shared_programs):
    # Without AVX2, PyTorch does not fuse SGD's multiply and add.
    scalar = tmp_path / "python"
    scalar.write_text(f'#!/bin/sh\nATEN_CPU_CAPABILITY=default exec "{sys.executable}" "$@"\n')
    scalar.chmod(0o755)
    pythons = [f"--python={python}" for python in (sys.executable, sys.executable, scalar)]
    # The last two leave uninitialised memory in their outputs.
    cases = ["torch/sgd-float32-sizes", "torch/sgd-bfloat16-sizes", "sgd-float32-first-overflows"]
    assert main(["check", "--live", "--json", *pythons, *(f"-k{name}" for name in cases)]) == 1
    document = json.loads(capsys.readouterr().out)
    assert document["first_changed"] == {"sgd": 2}
    assert [case["recordings"][1]["bits"] for case in document["cases"]] == ["same"] * 3


def test_record_replaces_only_when_told_to(tmp_path, capsys):
    record = ["record", "--out", str(tmp_path), "-k", "sgd-float32-sizes"]
    golden = tmp_path / "torch/sgd-float32-sizes.safetensors"
    golden.parent.mkdir()
    golden.write_text("precious")
    assert main(record) == 2
    assert golden.read_text() == "precious"
    assert main([*record, "--force"]) == 0
    assert list(golden.parent.iterdir()) == [golden]
    capsys.readouterr()
    assert [result["verdict"] for result in check_json(capsys, tmp_path)[1]] == ["exact"]


def test_recording_needs_no_jax(tmp_path):
    code = (
        "import sys, parity.oracles.main as oracle;"
        "oracle.main(sys.argv[1], 'torch/sgd-float32-sizes', 'fbgemm/adagradw-float32-large');"
        "assert not {'jax', 'refimpl', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


@pytest.mark.full
@pytest.mark.parametrize("source", ["generated", "file"])
def test_the_example_is_exact(tmp_path, capsys, source):
    ratings = tmp_path / "ratings.csv"
    lines = [f"{i % 13 + 1},{i * i % 101 + 7},{i % 10 / 2 + 0.5},{10**9 + i}" for i in range(500)]
    ratings.write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    (tmp_path / "movies.csv").write_text('movieId,title,genres\n7,"A, The",Drama|War\n8,B,War\n')
    command = [sys.executable, EXAMPLE, "--out", tmp_path / "run", "--steps", "20"]
    run = subprocess.run(command + [ratings] * (source == "file"), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert ("generated ratings" in run.stdout) == (source == "generated")
    status, results = check_json(capsys, tmp_path / "run")
    assert status == 0
    assert [(r["kernel"], r["verdict"], r["steps"]) for r in results] == [
        ("adamw", "exact", 20),
        ("adagradw", "exact", 20),
    ]
