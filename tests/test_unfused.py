"""`fused=False`, beyond its goldens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refimpl
from parity.goldens import path_of
from parity.hlo.cases import program_of
from parity.kernels import CASES
from refimpl.optim._engine.tensor_ops import GpuOps, TensorOps
from tests import rational
from tests.helpers import assert_same_bits, check_json, random, run_steps
from tests.test_check import mutate  # noqa: F401  (a fixture)
from tests.test_hlo_kernels import assert_clean

WITH_ROOTS = path_of(CASES["torch/adamw-float32-loop-long"])


def test_a_fault_as_small_as_the_roots_does_not_pass_for_it(mutate, capsys):  # noqa: F811
    mutate(TensorOps, "addcdiv", GpuOps.addcdiv)
    status, (result,) = check_json(capsys, WITH_ROOTS)
    assert (status, result["verdict"], result["mismatch"]["tensor"]) == (1, "FAIL", "0/param")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpus_adam_has_the_roundings_of_the_foreach_kernels(dtype):
    """The model has a line for each kernel's floating-point instructions, in rationals."""

    def f32(name, *operands):
        operands = np.broadcast_arrays(*map(np.float32, (*operands, 1, 1)[:3]))
        return rational.expected(name, operands, "float32", False)

    def kernel(name, *operands):
        return f32(name, *operands).astype(jnp.dtype(dtype))

    start, *gradients = random(0, (4, 99), dtype)
    p, m, v = start, np.zeros_like(start), np.zeros_like(start)
    for t, g in enumerate(gradients, 1):
        g = kernel("fma", p, 0.3, g)
        m = kernel("fma", 1 - 0.9, f32("sub", g, m), m)
        v = kernel("fma", 1 - 0.99, f32("mul", g, g), kernel("mul", v, 0.99))
        root = kernel("div", kernel("sqrt", v), (1 - 0.99**t) ** 0.5)
        p = kernel("fma", -0.1 / (1 - 0.9**t), f32("div", m, kernel("add", root, 1e-3)), p)
    tx = refimpl.adam(0.1, b2=0.99, eps=1e-3, weight_decay=0.3, fused=False, match="cuda")
    params, state = run_steps(tx, start, gradients)
    assert_same_bits((params, state.exp_avg, state.exp_avg_sq), (p, m, v))


def test_adagrads_rate_is_pythons_at_every_step(x64):
    """LLVM once fused `1 + (t - 1) * lr_decay`, which shows at one step in several."""
    tx, zero = refimpl.adagrad(0.01, lr_decay=0.03, eps=0.0, fused=False), np.zeros(())
    step, state = jax.jit(tx.step), tx.init(zero)
    actual = [step(zero - 1, state._replace(step=np.int32(t)), zero)[0] for t in range(100)]
    assert_same_bits(actual, [0.01 / (1 + t * 0.03) for t in range(100)])


def test_adams_correction_is_pythons_power_and_not_a_root(x64):
    corrections = {t: 1 - 0.999**t for t in range(1, 20_000)}
    telling = {t: x**0.5 for t, x in corrections.items() if x**0.5 != np.sqrt(x)}
    assert telling
    tx, zero = refimpl.adam(1.0, b1=0.0, eps=0.0, fused=False), np.zeros(())
    step, state = jax.jit(tx.step), tx.init(zero)
    actual = [step(zero - 1, state._replace(step=np.int32(t - 1)), zero)[0] for t in telling]
    assert_same_bits(actual, [1 / (np.sqrt(1 - 0.999) / root) for root in telling.values()])


def test_an_array_is_a_tensor_but_a_schedule_gives_floats():
    rate, (params, *gradients) = np.float32(0.013), random(1, (9, 99))

    def run(learning_rate):
        return run_steps(refimpl.adamw(learning_rate, fused=False), params, gradients)[0]

    as_float = run(float(rate))
    assert_same_bits(run(lambda _: jnp.asarray(rate)), as_float)
    assert (run(rate) != as_float).any()


@pytest.mark.parametrize(
    "name", ["torch/sgd-bfloat16-loop-threads", "cuda/adam-float32-foreach-all-options"]
)
def test_the_audit_finds_nothing(name):
    assert_clean(program_of(CASES[name]), "cuda")
