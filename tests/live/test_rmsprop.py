"""`refimpl.rmsprop` against the installed PyTorch's for-loop and foreach RMSprop."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import parity
from parity.errors import InputError
from parity.identify import identify
from parity.testing import goldens
from parity.verdict import Verdict
from refimpl import checkpoint
from tests.helpers import assert_same_bits
from tests.live.helpers import check, to_numpy, to_torch

ALL = {"lr": 0.03, "alpha": 0.9, "weight_decay": 0.1, "momentum": 0.7, "centered": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def root_off_by(monkeypatch, ulp):
    def sqrt(x):
        return (torch.from_numpy(np.sqrt(x.numpy())).view(torch.int32) + ulp).view(x.dtype)

    monkeypatch.setattr(torch.Tensor, "sqrt", sqrt)
    monkeypatch.setattr(torch.Tensor, "sqrt_", lambda x: x.copy_(sqrt(x)))


def record(path, optimizer, changes=({},) * 5):
    with parity.record(optimizer, path):
        for change in changes:
            for group in optimizer.param_groups:
                group.update(change)
                for param in group["params"]:
                    param.grad = torch.randn_like(param)
            optimizer.step()
    return check(path)


@pytest.mark.parametrize("foreach", [False, True])
def test_pytorchs_own_inputs_as_groups(tmp_path, foreach):
    (info,) = (info for info in optim_db if info.optim_cls is torch.optim.RMSprop)
    samples = [copy.deepcopy(sample.kwargs) for sample in info.optim_inputs_func(device="cpu")]
    groups = [{"params": [torch.randn(5, 7).bfloat16()]} | kwargs for kwargs in samples]
    assert len(groups) >= 5
    result = record(tmp_path / "t", torch.optim.RMSprop(groups, foreach=foreach))
    assert result.verdict == Verdict.EXACT


@pytest.mark.parametrize(("error", "verdict"), [(0, "exact"), (1, "within N ULP"), (2, "FAIL")])
def test_the_centered_root_is_the_only_difference(tmp_path, monkeypatch, error, verdict):
    root_off_by(monkeypatch, error)
    assert record(tmp_path / "t", torch.optim.RMSprop([torch.randn(99)], **ALL)).verdict == verdict


def test_a_scheduled_momentum_or_decay_of_zero_takes_upstreams_other_branch(tmp_path):
    optimizer = torch.optim.RMSprop([torch.randn(99).bfloat16()], **ALL)
    changes = [{}, {"momentum": 0.0}, {"weight_decay": 0.0}, {"momentum": 0.5, "alpha": 0.4}, {}]
    assert record(tmp_path / "t", optimizer, changes).verdict == Verdict.EXACT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_run_goes_to_jax_and_back_with_every_bit(monkeypatch, dtype):
    def start(weight):
        return torch.optim.RMSprop([("w", weight)], maximize=True, **ALL)

    def train(weight, optimizer, gradients):
        for weight.grad in gradients:
            optimizer.step()

    if dtype == torch.float32:
        root_off_by(monkeypatch, 0)
    weight, *gradients = torch.randn(12, 99, dtype=dtype)
    unbroken = weight.clone()
    train(unbroken, whole := start(unbroken), gradients)

    train(weight, first := start(weight), gradients[:3])
    run = checkpoint.from_torch({"w": weight}, first.state_dict())
    params, state, step = run.params, run.state, jax.jit(run.tx.step)
    for grad in gradients[3:8]:
        params, state = step({"w": to_numpy(grad)}, state, params)
    saved = run.to_torch(params, state)
    weights, state_dict = jax.tree.map(lambda x: to_torch(x) if hasattr(x, "shape") else x, saved)
    last = start(weight := weights["w"])
    last.load_state_dict(state_dict)
    train(weight, last, gradients[8:])

    assert last.state[weight].keys() == {"step", "square_avg", "grad_avg", "momentum_buffer"}
    ours, theirs = (weight, last.state[weight]), (unbroken, whole.state[unbroken])
    assert_same_bits(*jax.tree.map(to_numpy, (ours, theirs)))


def test_upstream_passes_as_a_users_kernel_and_a_wrong_one_fails():
    def kernel(param, grad, square_avg, grad_avg, momentum_buffer, step, **options):
        names = "lr", "alpha", "eps", "weight_decay", "momentum", "centered", "maximize", "foreach"
        optimizer = torch.optim.RMSprop([param], **{name: options[name] for name in names})
        state = {"square_avg": square_avg, "grad_avg": grad_avg, "momentum_buffer": momentum_buffer}
        optimizer.state[param], param.grad = state | {"step": torch.tensor(step - 1.0)}, grad
        optimizer.step()
        return state | {"param": param}

    for golden in goldens("rmsprop", dtype="bfloat16"):
        golden.check(kernel, arrays="torch")
    with pytest.raises(AssertionError, match="not the bits"):
        golden.check(lambda **given: kernel(**given | {"alpha": 0.5}), arrays="torch")


def test_identify_tells_the_loop_from_foreach(tmp_path):
    record(tmp_path / "t", torch.optim.RMSprop([torch.randn(99).bfloat16()], foreach=True))
    (finding,) = identify(tmp_path / "t")
    fits = {(x.implementation, x.options["match"], x.options["foreach"]) for x in finding.fits}
    assert fits == {("refimpl.rmsprop", "cpu", "True")}


def test_what_is_not_reproduced_is_refused(tmp_path):
    optimizer = torch.optim.RMSprop([torch.ones(3)], alpha=torch.tensor(0.9))
    with pytest.raises(InputError, match="other than lr"):
        parity.record(optimizer, tmp_path / "t")
