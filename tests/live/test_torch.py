"""refimpl against the installed PyTorch, on more inputs than the goldens hold."""

import copy
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.common_optimizers import optim_db

import parity
import refimpl
from parity.builds import release
from parity.kernels.optimizers import driver as torch_driver
from parity.kernels.optimizers.cases import DenseCase
from parity.verdict import Verdict
from tests.helpers import DTYPES, assert_same_bits, run_steps
from tests.live.helpers import check, to_numpy

HALF_DEFECTS = {"sgd": "sgd-skips-half-blocks", "adagrad": "adagrad-half-scalars"}
BEFORE_THE_FIXES = release(torch.__version__) < (2, 14, 1)
FUSED = {"Adam", "AdamW", "SGD", "Adagrad"}


def assert_exact_but_for_known_defects(result):
    excused = BEFORE_THE_FIXES and result.dtype.endswith("16") and result.kernel in HALF_DEFECTS
    if excused and result.verdict == Verdict.DEFECT:
        assert list(result.defects) == [HALF_DEFECTS[result.kernel]]
    else:
        assert result.verdict == Verdict.EXACT, result


@pytest.mark.full(but=["SGD-float32"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "info",
    [info for info in optim_db if info.optim_cls.__name__ in FUSED],
    ids=lambda info: info.name,
)
def test_pytorchs_own_inputs(tmp_path, info, dtype):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    samples = info.optim_inputs_func(device="cpu", dtype=dtype)
    assert len(samples) >= 5
    for index, sample in enumerate(samples):
        param = torch.randn(5, 7).to(dtype)
        optimizer = info.optim_cls([param], **copy.deepcopy(sample.kwargs), fused=True)
        parity.record(optimizer, tmp_path / str(index), steps=5)
        for _ in range(5):
            param.grad = torch.randn_like(param)
            optimizer.step()
        assert_exact_but_for_known_defects(check(tmp_path / str(index)))


def size(low, high):
    return st.just(0.0) | st.floats(low, high)


BETA = st.sampled_from([0.0, 0.5]) | st.floats(0.01, 0.9999)
COMMON = {"lr": st.floats(1e-5, 2), "weight_decay": size(1e-4, 1), "maximize": st.booleans()}
ADAM = COMMON | {"betas": st.tuples(BETA, BETA), "eps": size(1e-12, 0.1), "amsgrad": st.booleans()}
OPTIONS = {
    "adam": st.fixed_dictionaries(ADAM),
    "adamw": st.fixed_dictionaries(ADAM),
    "sgd": st.fixed_dictionaries(COMMON | {"momentum": size(0.1, 1), "dampening": size(0.01, 1)})
    | st.fixed_dictionaries(COMMON | {"momentum": st.floats(0.1, 1), "nesterov": st.just(True)}),
    "adagrad": st.fixed_dictionaries(
        COMMON
        | {
            "lr_decay": size(1e-4, 1),
            "initial_accumulator_value": size(1e-3, 9),
            "eps": size(1e-12, 1),
        }
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("kernel", OPTIONS)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_drawn_options(kernel, data):
    case = DenseCase(
        kernel,
        data.draw(st.sampled_from(DTYPES)),
        "drawn",
        data.draw(OPTIONS[kernel]),
        shapes=((data.draw(st.integers(1, 70) | st.integers(4090, 4120)),),),
        data=data.draw(st.sampled_from(["normal", "special"])),
        loss_scale=data.draw(st.none() | st.floats(0.5, 65536)),
        steps=6,
    )
    with tempfile.TemporaryDirectory() as folder:
        torch_driver.run(case, Path(folder, "trace"))
        assert_exact_but_for_known_defects(check(Path(folder, "trace")))


@pytest.mark.full(but=["Adam-*-bfloat16"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("Adam", {"weight_decay": 0.3, "amsgrad": True}, 31),
        ("AdamW", {}, 31),
        (
            "SGD",
            {"momentum": 0.7, "dampening": 0.2, "weight_decay": 0.3},
            15 if BEFORE_THE_FIXES else 31,
        ),
        ("Adagrad", {"weight_decay": 0.3}, 15 if BEFORE_THE_FIXES else 31),
    ],
)
def test_half_precision_in_bulk(name, options, length, dtype):
    """Which product is fused shows in about one half-precision result in 100,000."""
    torch.manual_seed(0)
    weights, *gradients = torch.randn(31, 4000, length).to(getattr(torch, dtype))
    tx = getattr(refimpl, name.lower())(0.3, **options)
    params = to_numpy(weights)
    step, state = jax.jit(jax.vmap(tx.step)), jax.vmap(tx.init)(params)
    rows = list(weights)
    optimizer = getattr(torch.optim, name)(rows, lr=0.3, fused=True, **options)
    for grads in gradients:
        for row, grad in zip(rows, grads, strict=True):
            row.grad = grad
        optimizer.step()
        params, state = step(to_numpy(grads), state, params)
        assert_same_bits(params, to_numpy(weights))
        for key in optimizer.state[rows[0]].keys() - {"step"}:
            expected = torch.stack([optimizer.state[row][key] for row in rows])
            assert_same_bits(getattr(state, key), to_numpy(expected))


def test_one_cycle_from_tables_with_a_transposed_kernel():
    torch.manual_seed(0)
    weight, *gradients = torch.randn(201, 13, 7)
    start, rates, betas = to_numpy(weight).T, [], []
    optimizer = torch.optim.AdamW([weight], fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=200)
    for weight.grad in gradients:
        rates.append(optimizer.param_groups[0]["lr"])
        betas.append(optimizer.param_groups[0]["betas"][0])
        optimizer.step()
        scheduler.step()
    tx = refimpl.adamw(refimpl.tabulated(rates), b1=refimpl.tabulated(betas), layout=(1, 0))
    params, state = run_steps(tx, start, [to_numpy(grad).T for grad in gradients])
    expected = weight, optimizer.state[weight]["exp_avg_sq"]
    assert_same_bits((params.T, state.exp_avg_sq.T), tuple(map(to_numpy, expected)))


def test_reduce_on_plateau_through_a_per_step_double():
    torch.manual_seed(0)
    weight, *gradients = torch.randn(41, 100)
    optimizer = torch.optim.Adam([weight], lr=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3, factor=0.7)
    tx, params = refimpl.adam(), to_numpy(weight)
    step, state = jax.jit(tx.step), tx.init(params)
    for weight.grad in gradients:
        rate = refimpl.double(optimizer.param_groups[0]["lr"])
        params, state = step(to_numpy(weight.grad), state, params, learning_rate=rate)
        optimizer.step()
        scheduler.step(1.0)
    assert optimizer.param_groups[0]["lr"] < 0.01
    assert_same_bits(params, to_numpy(weight))


def test_a_leaf_that_both_libraries_split_over_threads():
    torch.manual_seed(0)
    weight, *gradients = torch.randn(4, 1001, 1001)
    actual, _ = run_steps(refimpl.adamw(), to_numpy(weight), map(to_numpy, gradients))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for weight.grad in gradients:
        optimizer.step()
    assert_same_bits(actual, to_numpy(weight))


def test_the_step_count_stops_where_an_f32_does():
    weight = torch.ones(1, dtype=torch.float64)
    optimizer = torch.optim.Adagrad([weight], lr=1e3, lr_decay=1e-3, fused=True)
    optimizer.state[weight]["step"].fill_(2**24 - 2)
    with jax.enable_x64(True):
        tx, params = refimpl.adagrad(1e3, lr_decay=1e-3), np.ones(1)
        state = tx.init(params)._replace(step=np.int32(2**24 - 2))
        for _ in range(4):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            params, state = tx.step(np.ones(1), state, params)
    assert_same_bits(params, to_numpy(weight))
