"""The defects that have no golden excuse no bit that their models do not give."""

import pytest
import torch

import parity
from parity.builds import release
from parity.defects import DEFECTS
from parity.kernels import CASES, spec_of
from parity.kernels.reductions.driver import threads
from parity.verdict import Verdict
from tests import test_goldens
from tests.damage import with_one_wrong_bit
from tests.helpers import random
from tests.live.helpers import check, to_torch
from tests.test_damaged_traces import assert_excuses_only_its_own_bits

before_the_fixes = pytest.mark.skipif(release(torch.__version__) >= (2, 14, 1), reason="fixed")

ONLY_IN_2_13 = {
    "torch/sgd-bfloat16-sizes": "sgd-skips-half-blocks",
    "torch/adagrad-float16-long": "adagrad-half-scalars",
    "torch/embedding_bag-float32-by-frequency": "bag-wrong-frequency",
}
REPRODUCERS = test_goldens.DEFECTS | ONLY_IN_2_13


def test_every_defect_has_a_reproducer():
    assert set(REPRODUCERS.values()) == {defect.name for defect in DEFECTS}


@pytest.mark.full(but=["torch/sgd-bfloat16-sizes", "torch/adagrad-*"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=before_the_fixes) for name in ONLY_IN_2_13]
    + [name for name in test_goldens.DEFECTS if not CASES[name].has_golden],
)
def test_a_defect_excuses_only_its_own_bits(tmp_path, name):
    case, whole = CASES[name], tmp_path / "whole.safetensors"
    spec_of(case.kernel).load("driver").run(case, whole)
    assert_excuses_only_its_own_bits(whole, REPRODUCERS[name], tmp_path)


@pytest.fixture
def one_thread():
    """With more, the defective kernel races, and what it then reads is not compared."""
    with threads(1):
        yield


def record_sgd(path, params):
    optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01, fused=True)
    parity.record(optimizer, path, steps=4)
    for seed in range(4):
        for param in params:
            param.grad = to_torch(random(seed, param.numel())).to(param.dtype)
        optimizer.step()


@before_the_fixes
@pytest.mark.parametrize("full_every", [1, 10])
def test_the_bits_of_a_nan_are_misread_too(tmp_path, one_thread, full_every):
    param, path = to_torch(random(0, 47, "float16")), tmp_path / "whole.safetensors"
    optimizer = torch.optim.SGD([param], lr=0.1, momentum=0.9, maximize=True, fused=True)
    parity.record(optimizer, path, steps=4, full_every=full_every)
    for seed in range(4):
        param.grad = to_torch(random(seed, 47, "float16"))
        param.grad[seed::5] = torch.nan * (-1) ** seed
        optimizer.step()
    result = check(path)
    assert (result.verdict, bool(result.skipped)) == (Verdict.DEFECT, full_every > 1)


@before_the_fixes
def test_half_blocks_excuse_no_other_momentum(tmp_path, one_thread):
    params = [to_torch(random(0, 47, dtype)) for dtype in ("bfloat16", "float32")]
    record_sgd(whole := tmp_path / "whole.safetensors", params)
    assert (check(whole).verdict, check(whole).skipped) == (Verdict.DEFECT, {})
    # In f32, in a half-precision block, and in its tail.
    for place in ("1/momentum_buffer", 3), ("0/momentum_buffer", 30), ("0/momentum_buffer", 40):
        result = check(with_one_wrong_bit(whole, tmp_path / f"{place[1]}.safetensors", 3, *place))
        assert (result.verdict, result.mismatch.tensor) == (Verdict.FAIL, place[0])


@before_the_fixes
@pytest.mark.parametrize("full_every", [1, 10])
def test_what_is_read_past_the_buffer_is_in_the_verdict(tmp_path, full_every):
    param, path = to_torch(random(0, 32, "bfloat16")), tmp_path / "whole.safetensors"
    optimizer = torch.optim.SGD([param], lr=0.1, momentum=0.9, fused=True)
    # A view, so that the memory after it is known not to be zero.
    optimizer.state[param]["momentum_buffer"] = to_torch(random(1, 64, "bfloat16"))[:32]
    parity.record(optimizer, path, steps=4, full_every=full_every)
    for seed in range(4):
        param.grad = to_torch(random(seed, 32, "bfloat16"))
        optimizer.step()
    result = check(path)
    assert (result.verdict, list(result.skipped)) == (Verdict.DEFECT, ["0/momentum_buffer"])
    faulty = with_one_wrong_bit(path, tmp_path / "faulty.safetensors", 3, "0/momentum_buffer", 2)
    assert check(faulty).verdict == Verdict.FAIL
