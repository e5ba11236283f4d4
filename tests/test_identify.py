"""`parity identify`, on traces whose origin it is not told."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import refimpl
from parity import goldens
from parity.check.traces import check_trace
from parity.cli import main
from parity.errors import InputError
from parity.host import Host
from parity.identify import (
    Recorder,
    identify,
    kernels,
    record_reduction,
    recording,
)
from parity.identify.trial import Recording, Trial
from parity.kernels.optimizers import sieve
from parity.kernels.tables import variants as embeddings
from parity.trace.format import Step
from parity.trace.reader import open_trace
from parity.verdict import Verdict
from refimpl import reductions
from refimpl.reductions._engine.on_host import on_host
from refimpl.reductions._engine.problem import Problem
from tests.helpers import assert_same_bits, cancelling, edited_copy, random

F32 = np.float32
ONES = np.ones(3, F32)


def golden(name):
    return goldens.GOLDEN / f"{name}.safetensors"


def values(finding, implementation, option):
    return {v.options.get(option) for v in finding.fits if v.implementation == implementation}


def record(path, kernel, step, state, params=None, steps=12, **hyperparameters):
    params = {"b": np.zeros(5, F32), "w": random(0, (13, 7)) / 50} if params is None else params
    state = state(params)
    with Recorder(path, kernel, params, **hyperparameters) as recorder:
        for seed in range(1, 1 + steps):
            grads = jax.tree.map(lambda x, seed=seed: random(seed, x.shape, x.dtype.name), params)
            params, state = step(grads, state, params)
            recorder.add(grads, params, state)
    return path


def optax_step(tx):
    @jax.jit
    def step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def formulas_for(path, opmath="float32"):
    """Only the part of the search that compiles nothing."""
    steps = Recording(open_trace(path))
    trial = Trial("", [steps])
    with np.errstate(all="ignore"):
        sieve.search(trial, steps, list(steps), [jnp.dtype(opmath)])
    return trial.finding()


@pytest.mark.full
def test_stock_optax_is_named_with_the_decay_that_it_really_has(tmp_path):
    tx = optax.adamw(1e-3, weight_decay=0.1, mask={"b": False, "w": True})
    claim = {"weight_decay": 0.1, "mask": {"b": False, "w": True}}
    (found,) = identify(
        record(tmp_path / "a.safetensors", "adam", optax_step(tx), tx.init, **claim)
    )
    assert values(found, "optax.adamw", "jit") == {"the whole step"}
    assert {v.implementation for v in found.fits} <= {"optax.adamw", "formula"}
    assert {v.options["decay"].partition(":")[0] for v in found.fits} == {"decoupled"}
    assert {v.options["eps"] for v in found.fits} == {"outside the root"}
    assert not found.nearest


@pytest.mark.full
def test_a_false_provenance_is_not_believed(tmp_path, capsys):
    def lie(tensors, header, metadata):
        header["provenance"] |= {"device": "cpu", "torch": "2.14.1"}

    path = edited_copy(golden("cuda-2.10/sgd-float32-all-options"), tmp_path / "a.safetensors", lie)
    assert main(["identify", str(path), "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["findings"]
    ours = [fit["options"] for fit in found["fits"] if fit["implementation"] == "refimpl.sgd"]
    assert {
        "match": "cuda-2.10",
        "fused": "True",
        "opmath": "float32",
        "subnormals": "keep",
    } in ours
    assert not [o for o in ours if o["match"] == "cpu" and o.get("opmath") != "float64"]


@pytest.mark.parametrize("where", ["digest", "value"])
def test_one_wrong_bit_at_the_last_step_leaves_no_fit(tmp_path, capsys, where):
    def damage(tensors, header, metadata):
        if where == "digest":
            tensors["digests"][-1, 0] ^= 1
        else:
            tensors["after/11/b/param"].view(np.int32)[-1] ^= 1

    tx = refimpl.sgd(0.03)
    path = record(tmp_path / "a.safetensors", "sgd", jax.jit(tx.step), tx.init, learning_rate=0.03)
    status = main(["identify", str(edited_copy(path, tmp_path / "b.safetensors", damage))])
    text = capsys.readouterr().out
    assert "refimpl.sgd" in text
    assert status == 1
    assert "fits. These come nearest" in text
    # Each got through all the steps before, so nothing but that bit stood in its way.
    assert text.count("differs at step 11, in b/param") == 3


def numpy_amsgrad(eps_inside, beta2=0.999):
    """Optax's maximum, in the roundings of plain NumPy."""

    def step(g, state, p):
        t = state["t"] + 1
        m = 0.9 * state["mu"] + (1 - 0.9) * g
        v = beta2 * state["nu"] + (1 - beta2) * g * g
        peak = np.maximum(state["nu_max"], v / (1 - beta2**t))
        d = np.sqrt(peak + 1e-8) if eps_inside else np.sqrt(peak) + 1e-8
        return p - 1e-3 * (m / (1 - 0.9**t)) / d, {"t": t, "mu": m, "nu": v, "nu_max": peak}

    return step, lambda p: {"t": 0, "mu": 0 * p, "nu": 0 * p, "nu_max": 0 * p}


@pytest.mark.parametrize("eps", ["outside the root", "inside the root"])
def test_a_users_own_kernel_is_spelled_out(tmp_path, eps):
    kernel = numpy_amsgrad(eps.startswith("inside"))
    path = record(tmp_path / "a.safetensors", "adam", *kernel, random(0, 99) / 50, amsgrad=True)
    found = formulas_for(path)
    expected = {"eps": eps, "amsgrad": "max of v/c2", "fma": "none", "v": "b2*v + (1-b2)*g*g"}
    for option, value in (expected | {"step": "lr*(m/c1)/d", "scalars": "in double"}).items():
        assert values(found, "formula", option) == {value}


def test_the_nearest_formula_has_the_right_form_but_is_not_claimed(tmp_path):
    kernel = numpy_amsgrad(eps_inside=True, beta2=0.9990001)
    path = record(tmp_path / "a.safetensors", "adam", *kernel, random(0, 99) / 50, amsgrad=True)
    found = formulas_for(path)
    assert not found.fits
    options = found.nearest[0].variant.options
    assert (options["eps"], options["amsgrad"]) == ("inside the root", "max of v/c2")


@pytest.mark.parametrize(("dtype", "opmath"), [("bfloat16", "bfloat16"), ("float32", "float64")])
def test_the_working_precision_is_told_apart(tmp_path, dtype, opmath):
    def step(g, state, p):
        number = jnp.dtype(opmath).type
        buffer = number(0.9) * state["trace"].astype(opmath) + g.astype(opmath)
        new = p.astype(opmath) - number(0.03) * buffer
        return new.astype(dtype), {"trace": buffer.astype(dtype)}

    path = record(
        tmp_path / "a.safetensors", "sgd", step, lambda p: {"trace": np.zeros_like(p)},
        random(0, 99, dtype), learning_rate=0.03, momentum=0.9,
    )  # fmt: skip
    assert values(formulas_for(path, opmath), "formula", "momentum") == {"b = mu*b + g"}
    assert not formulas_for(path, "float32").fits


@pytest.mark.parametrize("subnormals", ["flush", "keep"])
def test_flushing_is_told_apart_where_it_shows(tmp_path, subnormals):
    tx, params = refimpl.sgd(0.03, subnormals=subnormals), random(0, (13, 7), kind="tiny")
    grads, path = random(1, (13, 7), kind="tiny"), tmp_path / "a.safetensors"
    with Recorder(path, "sgd", params, learning_rate=0.03) as recorder:
        recorder.add(grads, *tx.step(grads, tx.init(params), params))
    assert values(formulas_for(path), "formula", "subnormals") == {subnormals}
    steps = Recording(open_trace(path))
    trial = Trial("", [steps])
    kernels.search(trial, steps.parts, kernels.Kernel("sgd", {}, {"match": "cpu"}))
    assert values(trial.finding(), "refimpl.sgd", "subnormals") == {subnormals}


def test_what_a_fit_takes_from_the_trace_is_named():
    steps = Recording(open_trace(golden("torch/sgd-float32-first-overflows")))
    trial = Trial("", [steps])
    kernels.search(trial, steps.parts, kernels.Kernel("sgd", {}, {"match": "cpu"}))
    assert {x.options["defect"] for x in trial.fits} == {"sgd-uninitialised-momentum"}
    assert "uninitialised memory was taken from the trace: 0/momentum_buffer" in trial.notes


def test_a_bags_defect_and_device_are_named():
    (found,) = identify(golden("cuda/embedding_bag-float32-short-sum"))
    assert values(found, "refimpl.embedding_bag", "match") == {"cuda", "rocm"}
    assert values(found, "refimpl.embedding_bag", "defect") == {"bag-ignores-last-offset"}


def test_a_table_with_eps_inside_the_root(tmp_path):
    weights, g = (
        random(0, (4, 4)),
        F32(2.0**-10) * np.arange(1, 5, dtype=F32).repeat(4).reshape(4, 4),
    )
    total = g[:, 0] * g[:, 0]
    new = weights - (F32(0.5) / np.sqrt(total + F32(1e-5)))[:, None] * g
    step = Step(
        0,
        {"iteration": 1.0, "learning_rate": 0.5, "eps": 1e-5, "weight_decay": 0.0},
        {"indices": np.arange(4), "offsets": np.arange(5), "grad_out": g},
        {"0/weights": weights, "0/momentum1": np.zeros(4, F32)},
        {},
        {"0/weights": new, "0/momentum1": total, "output": weights},
    )
    options = open_trace(golden("fbgemm/rowwise_adagrad-float32-long")).parts[0].options
    options |= {
        "tables": [[4, 4]],
        "feature_table_map": [0],
        "pooling": "sum",
        "max_gradient": None,
    }
    recording._write(tmp_path / "a.safetensors", "rowwise_adagrad", options, [step])

    steps = Recording(open_trace(tmp_path / "a.safetensors"))
    trial = Trial("", [steps])
    for kernel in embeddings.tables(steps.parts):
        if kernel.keywords["match"] == "cpu" and "opmath" not in kernel.keywords:
            kernels.search(trial, steps.parts, kernel)
    assert values(trial.finding(), "refimpl.TableBatchedEmbedding", "eps") == {"inside the root"}


@pytest.mark.full(but=["*-numpy.sum"])
@pytest.mark.parametrize(("library", "name"), [(np, "numpy.sum"), (jnp, "jax.numpy.sum")])
def test_a_librarys_sum_is_named(tmp_path, library, name):
    x = cancelling(0, (40, 77), [1])
    record_reduction(tmp_path / "a.safetensors", "sum", x, library.sum(x, 1), 1)
    (found,) = identify(tmp_path / "a.safetensors")
    assert [fit.implementation for fit in found.fits] == [name]


@pytest.mark.full
def test_a_tiling_is_found_without_the_traces_word_for_it(tmp_path):
    def forget(tensors, header, metadata):
        header["provenance"] = {}
        del header["options"]["arguments"]["calls"][0]["tiling"]

    source = golden("cuda/sum-float32-inductor-persistent")
    (found,) = identify(edited_copy(source, tmp_path / "a.safetensors", forget))
    # Recorded with xblock=8, which lays the terms out as the default does.
    assert "Triton()" in values(found, "refimpl.reductions.sum", "order")
    assert all(fit.options["order"].startswith("Triton") for fit in found.fits)


@pytest.mark.parametrize(
    ("function", "order", "dtype", "accumulator", "keep"),
    [
        ("mean", reductions.H100, "float32", None, False),
        ("sum", reductions.TorchCPU(), "bfloat16", "float64", True),
        ("mean", reductions.Triton(2, 16, 1), "float16", "float16", False),
    ],
)
def test_numpy_runs_an_order_as_refimpl_does(function, order, dtype, accumulator, keep):
    x = np.concatenate([random(0, (60, 41), dtype, kind) for kind in ("wide", "tiny", "special")])
    problem = Problem(
        function, x.shape, (1,), x.dtype, accumulator and jnp.dtype(accumulator), keep
    )
    with np.errstate(all="ignore"):
        ours = on_host(order, Host(problem.precision().dtype, keep), x, problem)
    options = {"accumulator": accumulator, "subnormals": "keep" if keep else "flush"}
    assert_same_bits(ours, getattr(reductions, function)(x, 1, order=order, **options))


def test_a_run_under_way_can_be_recorded_and_checked(tmp_path):
    rate = refimpl.tabulated([0.1, 0.2, 0.3])
    tx, path = refimpl.adagrad(rate, lr_decay=0.1), tmp_path / "a.safetensors"
    step = jax.jit(tx.step)
    params, state = step(ONES, tx.init(ONES), ONES)
    with Recorder(
        path, "adagrad", params, count=1, state=state, learning_rate=rate, lr_decay=0.1
    ) as r:
        for grads in random(0, (2, 3)):
            params, state = step(grads, state, params)
            r.add(grads, params, state)
    result = check_trace("", open_trace(path))
    assert (result.verdict, sorted(result.tensors)) == (
        Verdict.EXACT,
        ["0/param", "0/step", "0/sum"],
    )


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda path: Recorder(path, "lion", ONES), "kernel must be one of"),
        (lambda path: Recorder(path, "adam", ONES, lr=0.1), "adam has no lr"),
        (lambda path: Recorder(path, "adam", ONES, count=5), "with the state"),
        (lambda path: Recorder(path, "sgd", np.arange(3)), "is int64"),
        (lambda path: Recorder(path.with_suffix(".npz"), "sgd", ONES), "must end in"),
        (lambda path: Recorder(path, "sgd", ONES).add(ONES[:2], ONES), "0/grad is float32.2."),
        (lambda path: Recorder(path, "sgd", ONES).add([ONES], ONES), "but params is"),
        (
            lambda path: Recorder(path, "adam", ONES).add(ONES, ONES, {"m": ONES}),
            "none of the fields",
        ),
        (lambda path: Recorder(path, "sgd", ONES).close(), "no step"),
        (lambda path: jax.jit(lambda x: Recorder(path, "sgd", x))(ONES), "outside jit"),
        (lambda path: record_reduction(path, "sum", ONES, 3.0), "result must be float32"),
        (lambda path: record_reduction(path, "sum", ONES, F32(3), ord=1), "sum has no ord"),
    ],
)
def test_recording_refuses(tmp_path, act, message):
    with pytest.raises(InputError, match=message):
        act(tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


def test_recording_overwrites_nothing(tmp_path):
    path = tmp_path / "a.safetensors"
    recorder = Recorder(path, "sgd", ONES)
    recorder.add(ONES, ONES)
    path.write_text("mine")
    with pytest.raises(InputError, match="exists"):
        recorder.close()
    assert path.read_text() == "mine"


def test_bad_input_is_one_line_and_status_2(tmp_path, capsys):
    def without_weights(tensors, header, metadata):
        del tensors["before/0/0/param"]

    (tmp_path / "empty.safetensors").touch()
    edited_copy(golden("torch/sgd-float32-plain"), tmp_path / "cut.safetensors", without_weights)
    causes = {
        tmp_path / "absent": "no such file",
        tmp_path / "empty.safetensors": "not a safetensors file",
        tmp_path / "cut.safetensors": "cannot be replayed",
        tmp_path: "holds 2 traces",
        golden("fbgemm/permute-float32-repeats"): "nothing to identify",
    }
    for path, cause in causes.items():
        assert main(["identify", str(path)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert str(path) in line
        assert cause in line.replace(str(path), "")


def test_names_stay_text(tmp_path):
    path = tmp_path / "a.safetensors"
    with Recorder(path, "sgd", {"a/\x1b[31m": ONES}) as recorder:
        recorder.add({"a/\x1b[31m": ONES}, {"a/\x1b[31m": 5 * ONES})
    text = str(formulas_for(path))
    assert "a/\\x1b[31m/param" in text
    assert "\x1b" not in text
