"""How `parity check` treats a trace from a GPU. These are CPU goldens under another label."""

import numpy as np
import pytest

from parity.builds import match_of, uncovered
from parity.goldens import path_of
from parity.kernels import CASES
from parity.replay import family_of
from parity.trace import format as fmt
from parity.trace.reader import open_trace
from tests.helpers import check_json, edited_copy
from tests.test_check import flip

H100 = {
    "device": "cuda",
    "torch": "2.11.0+cu130",
    "gpu": "NVIDIA H100 80GB HBM3",
    "warp_size": 32,
    "multiprocessors": 132,
    "threads_per_multiprocessor": 2048,
}


def test_the_build_chooses_the_match():
    builds = H100, H100 | {"torch": "2.10.0+cu128"}, H100 | {"device": "rocm"}, {"device": "cpu"}
    assert list(map(match_of, builds)) == ["cuda", "cuda-2.10", "rocm", "cpu"]
    assert uncovered(H100) == []
    assert uncovered(H100 | {"gpu": "A100", "torch": "2.4.0"}) == ["gpu A100", "torch 2.4.0"]


@pytest.mark.full(but=["adamw-*"])
@pytest.mark.parametrize(
    "name", ["adamw-float32-long", "sum-float32-axes", "embedding_bag-float32-weighted"]
)
def test_the_cpus_bits_do_not_pass_for_a_gpus(tmp_path, capsys, name):
    source, target = path_of(CASES[f"torch/{name}"]), tmp_path / "relabelled.safetensors"
    edited_copy(source, target, lambda _, header, __: header.update(provenance=H100))
    status, (result,) = check_json(capsys, target)
    assert (status, result["verdict"]) == (1, "FAIL")


def test_a_named_cause_excuses_only_so_much(tmp_path, capsys):
    source, target = path_of(CASES["torch/std-float32-axes"]), tmp_path / "moved.safetensors"

    def as_compiled(_, header, __):
        header["provenance"] = H100
        header["options"]["arguments"]["calls"][0]["tiling"] = {"rblock": 32, "num_warps": 1}

    (part,) = open_trace(edited_copy(source, tmp_path / "compiled.safetensors", as_compiled)).parts
    ours = [
        np.asarray(family_of(part).build(part, {})({}, step)["0/output"]) for step in part.steps()
    ]
    for ulp, verdict in (4, "within N ULP"), (5, "FAIL"):

        def move(tensors, *_, ulp=ulp):
            for number, result in enumerate(ours):
                bits = result.view(np.int32) + np.int32(ulp * (number == 2))
                tensors[f"after/{number}/0/output"] = bits.view(np.float32)
                tensors["digests"][number] = fmt.digest("float32", bits)

        _, (result,) = check_json(capsys, edited_copy(part.path, target, move))
        assert (result["verdict"], result["mismatch"]["max_ulp"]) == (verdict, ulp)
        if verdict != "FAIL":
            # Nor does it excuse values that are not those of their digest.
            damaged = edited_copy(target, tmp_path / "d.safetensors", flip("digests", (2, 0)))
            assert check_json(capsys, damaged)[0] == 1
