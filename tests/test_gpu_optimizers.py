"""The dense optimizers' GPU arithmetic.

`sm_90_interpreted.safetensors` is no golden, since no GPU ran it. It has what thread 0 of the
wheels' own sm_90 kernels computes when their disassembly is interpreted an instruction at a
time, with the nearest float for the hardware's approximate reciprocal and root.
`python -m scripts.sm_90` computes it: see docs/goldens.md.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import refimpl
from parity import compare
from parity.kernels.reductions.replay import WELFORD_SLACK
from refimpl import reductions
from refimpl.arith.libm import nvidia
from tests.helpers import assert_same_bits, random, run_steps

DATA = Path(__file__).parent / "data/sm_90_interpreted.safetensors"
with safetensors.safe_open(DATA, "numpy") as file:
    CALLS = json.loads(file.metadata()["calls"])


@pytest.mark.parametrize("index", range(len(CALLS)))
def test_the_machine_code(x64, index):
    call, tensors = CALLS[index], safetensors.numpy.load_file(DATA)
    tx = getattr(refimpl, call["kernel"])(**call["options"])
    step, of_thread_0 = jax.jit(tx.step), np.s_[:: (call["size"] - 1) // 3]

    def named(moment, draw):
        prefix = f"{index}/{moment}/"
        return {n.removeprefix(prefix): x[draw] for n, x in tensors.items() if n.startswith(prefix)}

    for draw, number in enumerate(tensors[f"{index}/step"]):
        before = {name: np.ones(call["size"], x.dtype) for name, x in named("before", draw).items()}
        for name, x in named("before", draw).items():
            before[name][of_thread_0] = x
        param, grad = before.pop("param"), before.pop("grad")
        values = map(refimpl.double, tensors[f"{index}/per_step"][draw])
        per_step = dict(zip(call["per_step"], values, strict=True), grad_scale=call["grad_scale"])
        param, state = step(
            grad, tx.init(param)._replace(step=number - 1, **before), param, **per_step
        )
        after = {"param": param} | {name: getattr(state, name) for name in before}
        assert_same_bits(
            {n: np.asarray(x)[of_thread_0] for n, x in after.items()}, named("after", draw)
        )


@pytest.mark.full(but=["shape1"])
@pytest.mark.parametrize("shape", [(90, 52), (91, 51)])
def test_the_hardwares_instructions_and_a_layout_change_no_bit(shape):
    param, grads = random(0, shape), [random(step, shape, kind="special") for step in (1, 2)]
    expected = run_steps(refimpl.adam(weight_decay=0.1, match="cuda"), param, grads)[0]

    tx = refimpl.adam(weight_decay=0.1, match="cuda", layout=(1, 0))
    portable = jax.vmap(lambda param, grads: run_steps(tx, param, grads)[0])
    assert_same_bits(portable(param.T[None], [g.T[None] for g in grads])[0].T, expected)


@pytest.fixture
def shifted_reciprocal(monkeypatch):
    """Moves each reciprocal by up to 1 ULP, as the hardware's instruction may."""
    nearest = nvidia.reciprocal

    def shift(by):
        def reciprocal(x):
            bits = nearest(x).view(np.int32)
            return (bits + by(bits) * (bits << 9 != 0)).view(np.float32)

        jax.clear_caches()
        monkeypatch.setattr(nvidia, "reciprocal", reciprocal)

    yield shift
    jax.clear_caches()


def test_powf_hardly_depends_on_the_approximate_reciprocal(x64, shifted_reciprocal):
    rng, usual = np.random.default_rng(0), [0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999]
    drawn = 1 - 10 ** rng.uniform(-5, -0.3, 50_000)
    # After 18 / (1 - beta) steps, the correction is 1.
    steps = [np.arange(1, 18 / (1 - beta)) for beta in usual]
    betas = np.concatenate([drawn, *map(np.full_like, steps, usual)], dtype=np.float32)
    steps = np.concatenate(
        [np.ceil(rng.uniform(0, 5, 50_000) / (1 - drawn)), *steps], dtype=np.float32
    )

    def powers():
        return np.asarray(nvidia.powf(betas, steps), np.float32)

    ours = powers()
    assert compare.difference((betas.astype(float) ** steps).astype(np.float32), ours).max_ulp == 1
    for direction in 1, -1:
        shifted_reciprocal(lambda _, direction=direction: direction)
        shifted = powers()
        found = compare.difference(ours[:50_000], shifted[:50_000])
        assert (found.max_ulp, found.count < 50) == (1, True)
        assert_same_bits(1 - shifted[50_000:], 1 - ours[50_000:])


@pytest.mark.parametrize("function", [nvidia.powf, nvidia.pow])
def test_pow_follows_c_in_special_cases(x64, function):
    dtype = np.float32 if function is nvidia.powf else np.float64
    bases = np.array([0, -0.0, 1, -2, 0.5, np.inf, -np.inf, np.nan], dtype)[:, None]
    exponents = np.array([0, 2, 3, -3, 2000, -2001], dtype)
    with np.errstate(all="ignore"):
        assert_same_bits(np.asarray(function(bases, exponents), dtype), bases**exponents)
    assert np.isnan(function(dtype(-4), dtype(0.5)))


@pytest.mark.full
def test_the_bound_on_inductors_variance(shifted_reciprocal):
    x = random(0, (300, 1117), kind="offset")

    def variances():
        return np.asarray(reductions.var(x, 1, order=reductions.Triton(1, 32, 1)))

    ours = variances()
    shifted_reciprocal(lambda bits: bits % 3 - 1)
    assert 1 <= compare.difference(ours, variances()).max_ulp <= WELFORD_SLACK.ulp


def test_rocm_differs_from_cuda_by_rounding_only():
    param, grads = random(0, 48, kind="offset"), [random(step, 48) for step in range(1, 30)]
    on_rocm, on_cuda = (
        run_steps(refimpl.adam(0.01, weight_decay=0.1, match=match), param, grads)[0]
        for match in ("rocm", "cuda")
    )
    np.testing.assert_allclose(on_rocm, on_cuda, atol=1e-6)
