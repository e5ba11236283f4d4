"""refimpl against the installed FBGEMM, on more inputs than the goldens hold."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import refimpl
from parity.kernels import CASES
from parity.kernels.tables import driver as fbgemm_driver
from parity.kernels.tables.cases import TableCase
from parity.kernels.tables.driver import fbgemm
from parity.verdict import Verdict
from tests.helpers import assert_same_bits
from tests.live.helpers import check, to_numpy

RATES = {
    "learning_rate": st.floats(1e-3, 0.9),
    "eps": st.floats(1e-10, 0.1),
    "weight_decay": st.floats(0, 1),
}
COUNTING = RATES | {"counter_halflife": st.integers(-3, 30)}
OPTIONS = {
    "none": {"learning_rate": RATES["learning_rate"], "eps": RATES["eps"]},
    "l2": RATES,
    "decouple": RATES,
    "counter": COUNTING
    | {
        "counter_weight_decay_mode": st.sampled_from(["adagradw", "l2", "decouple", "none"]),
        "adjustment_iter": st.integers(-1, 8),
        "adjustment_ub": st.floats(0.1, 3),
        "learning_rate_mode": st.sampled_from(
            [mode.name.lower() for mode in fbgemm.LearningRateMode]
        ),
        "tail_id_threshold": st.floats(0, 2),
        "tail_id_threshold_is_ratio": st.booleans(),
        "max_counter_update_freq": st.integers(1, 5),
    },
    "cowclip": COUNTING
    | {
        "counter_weight_decay_mode": st.sampled_from(["l2", "decouple", "none"]),
        "weight_norm_coefficient": st.floats(0, 1),
        "lower_bound": st.floats(0, 1),
    },
}


def drawn_case_is_exact(mode, data):
    options = data.draw(st.fixed_dictionaries(OPTIONS[mode])) | {"weight_decay_mode": mode}
    pooling = data.draw(st.sampled_from(["sum", "none"]))
    case = TableCase(
        "rowwise_adagrad",
        data.draw(st.sampled_from(["float32", "float16"])),
        "drawn",
        options,
        tables=((data.draw(st.sampled_from([20, 900])), 4 * data.draw(st.integers(1, 20))),),
        features=(0, 0) if mode != "none" or data.draw(st.booleans()) else None,
        pooling=pooling,
        batch=200,
        weighted=pooling == "sum" and data.draw(st.booleans()),
        steps=15,
        evaluations=(3, 9),
        repair_max_counter=mode == "counter",
    )
    with tempfile.TemporaryDirectory() as folder:
        fbgemm_driver.run(case, Path(folder, "trace"))
        result = check(Path(folder, "trace"))
    assert result.verdict == Verdict.EXACT, result


@pytest.mark.full
@pytest.mark.parametrize("mode", ["none", "l2", "decouple", "cowclip"])
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_drawn_options(mode, data):
    drawn_case_is_exact(mode, data)


@pytest.mark.full
@settings(max_examples=16, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_drawn_counter_options(data):
    drawn_case_is_exact("counter", data)


def test_adagradw_on_a_row_looked_up_at_steps_1_and_5():
    """Through the public defaults: rows from the gradient, and the transform's own count."""
    torch.manual_seed(0)
    case = CASES["fbgemm/adagradw-float32-steps-1-and-5"]
    module = fbgemm_driver.build_module(case)
    (weights,) = module.split_embedding_weights()
    tx, table = refimpl.adagradw(0.07, weight_decay=0.3), to_numpy(weights.normal_())
    step, state = jax.jit(tx.step), tx.init(table)
    for ids in case.lookups:
        grad_out, grads = torch.randn(5, 20), np.zeros((30, 20), np.float32)
        module(torch.tensor(ids), torch.arange(6)).backward(grad_out)
        grads[list(ids)] = grad_out
        table, state = step(grads, state, table)
    expected = [weights, *module.split_optimizer_states()[0]]
    actual = [table, state.momentum1, state.prev_iter, state.row_counter]
    assert_same_bits(actual, list(map(to_numpy, expected)))


def installed(dim=4, **options):
    spec = 3, dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec], **options)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad"])
def test_both_sides_with_every_default(name):
    module = installed(optimizer=fbgemm.OptimType[f"EXACT_{name.upper()}"])
    (weights,) = module.split_embedding_weights()
    tbe = refimpl.TableBatchedEmbedding([(3, 4)], optimizer=getattr(refimpl, name)())
    state, grad_out = tbe.init([to_numpy(weights.zero_())]), torch.linspace(1e-8, 4e-8, 4)[None]
    module(torch.tensor([1]), torch.arange(2)).backward(grad_out)
    state = tbe.step(state, to_numpy(grad_out), [1], [0, 1])
    assert_same_bits(tbe.weights(state)[0], to_numpy(weights))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dim": 6}, "multiple of 4"), ({"weights_precision": fbgemm.SparseType.BF16}, "BFloat16")],
)
def test_upstream_refuses_what_the_docs_call_extensions(options, message):
    with pytest.raises((AssertionError, RuntimeError), match=message):
        installed(**options)(torch.tensor([1]), torch.arange(2))


def test_modes_can_be_fbgemms_enums():
    tx = refimpl.rowwise_adagrad(
        weight_decay_mode=fbgemm.WeightDecayMode.COUNTER,
        counter_weight_decay_mode=fbgemm.CounterWeightDecayMode.ADAGRADW,
        learning_rate_mode=fbgemm.LearningRateMode.COUNTER_SGD,
    )
    assert tx.init(np.ones((2, 4), np.float32)).max_counter == 1


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["table_sgd", "table_adagrad", "rowwise_adagrad"])
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_drawn_batches(kernel, data):
    """In bulk: a product that is fused or not shows in few fp16 results."""
    pooling = data.draw(st.sampled_from(["mean", "sum"]))
    variable = kernel != "table_adagrad" and data.draw(st.booleans())
    dims = st.integers(1, 33).map(lambda n: 4 * n)
    case = TableCase(
        kernel,
        data.draw(st.sampled_from(["float16", "float32"])),
        "drawn",
        {"learning_rate": 0.3},
        tables=((2000, data.draw(dims)), (50, data.draw(dims))),
        features=(0, 1, 1),
        pooling=pooling,
        batch=300,
        bag=(0, 25),
        batch_sizes=((300, 100), (0, 7), (50, 50)) if variable else None,
        weighted=pooling == "sum" and data.draw(st.booleans()),
        output_dtype=data.draw(st.sampled_from(["float16", "float32"])),
        max_gradient=data.draw(st.none() | st.floats(0.1, 2)),
        steps=4,
        cycle=1,
        evaluations=(2,),
    )
    with tempfile.TemporaryDirectory() as folder:
        fbgemm_driver.run(case, Path(folder, "trace"))
        result = check(Path(folder, "trace"))
    assert result.verdict == Verdict.EXACT, result
