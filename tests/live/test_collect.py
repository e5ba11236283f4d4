"""The path of a GPU machine, taken on the CPU."""

import json
import tarfile

from parity.cli import main


def collected(tmp_path, *arguments):
    archive = tmp_path / "out.tar.xz"
    status = main(["collect", str(archive), *map(str, arguments)])
    with tarfile.open(archive) as file:
        file.extractall(tmp_path / "out", filter="data")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    return status, {outcome.pop("stage"): outcome for outcome in summary}


def test_it_records_replays_and_measures(tmp_path, shared_programs):
    filters = "-k", "torch/sgd-float32-plain", "-k", "torch/std-float32"
    workload = "reduce/sum-f32-inner"
    status, stages = collected(tmp_path, "--match", "cpu", *filters, "--benchmarks", workload)
    assert status == 0
    assert [stages[f"replay-{name}"]["verdicts"]["exact"] for name in ("recorded", "stored")] == [
        2,
        2,
    ]
    assert len(list((tmp_path / "out/golden/torch").iterdir())) == 2
    assert stages["bench-reduce-sum-f32-inner"]["verdicts"]["exact"] == 1
    measured = json.loads((tmp_path / "out/bench-reduce-sum-f32-inner.json").read_text())
    assert measured["results"][0]["ratios"]["torch"]["must"] == 1.5
    assert main(["collect", str(tmp_path / "other.tar.xz"), "--benchmarks", "nonesuch"]) == 2
    assert main(["collect", str(tmp_path / "out.tar.xz")]) == 2


def test_a_missing_gpu_is_named_and_a_hang_is_cut_short(tmp_path):
    status, stages = collected(
        tmp_path, "--match", "rocm", "-k", "rocm/sgd-float32", "--benchmarks"
    )
    assert status == 2
    assert "cannot record rocm/sgd-float32" in stages["record-eager"]["error"]

    (tmp_path / "out.tar.xz").unlink()
    status, stages = collected(tmp_path, "--seconds", "0")
    assert (status, stages["bench-reduce-sum"]["status"]) == (2, "out of time")
