import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import refimpl
from tests.helpers import assert_same_bits, random, run_steps

FACTORIES = [
    refimpl.adam,
    refimpl.adamw,
    refimpl.sgd,
    refimpl.adagrad,
    refimpl.rowwise_adagrad,
    refimpl.adagradw,
    # So that its first step, like the others', is about the learning rate.
    pytest.param(functools.partial(refimpl.rmsprop, decay=0.001), id="rmsprop"),
]
each_optimizer = pytest.mark.parametrize("factory", FACTORIES)

# Weights far from zero and small steps, so that adding the update is exact.
PARAMS = {"a": 4 + np.tanh(random(0, (3, 4))), "b": 4 + np.tanh(random(1, (3, 4)))}
GRADS = {"a": np.tanh(random(2, (3, 4))), "b": np.tanh(random(3, (3, 4)))}


def run_updates(tx, gradients, params=PARAMS, **extra_args):
    @jax.jit
    def train(params, state, grads):
        updates, state = tx.update(grads, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for grads in gradients:
        params, state = train(params, state, grads)
    return params, state


@pytest.mark.full(but=["sgd"])
@each_optimizer
def test_combinators(factory):
    tx = factory(0.125)
    expected, _ = run_steps(tx, PARAMS, [GRADS] * 2)
    halved = jax.tree.map(lambda g: g / 2, GRADS)
    poisoned = jax.tree.map(lambda g: g * np.nan, GRADS)
    for combined, gradients in [
        (optax.chain(optax.scale(2), tx), [halved] * 2),
        (optax.multi_transform({0: tx, 1: tx}, {"a": 0, "b": 1}), [GRADS] * 2),
        (optax.MultiSteps(tx, 2), [GRADS] * 4),
        (optax.apply_if_finite(tx, 5), [GRADS, poisoned, GRADS]),
    ]:
        assert_same_bits(run_updates(combined, gradients)[0], expected)
    masked, _ = run_updates(optax.masked(tx, {"a": True, "b": False}), [GRADS] * 2)
    assert_same_bits(masked["a"], expected["a"])


@pytest.mark.full(but=["sgd", "rowwise_adagrad"])
@each_optimizer
def test_inject_hyperparams_runs_but_rounds_them(factory):
    tx = optax.inject_hyperparams(factory)(learning_rate=optax.constant_schedule(0.1))
    actual, _ = run_updates(tx, [GRADS] * 2)
    expected, _ = run_steps(factory(0.1), PARAMS, [GRADS] * 2)
    np.testing.assert_allclose(actual["a"], expected["a"], rtol=1e-6)
    assert (actual["a"] != PARAMS["a"]).all()


def test_inject_hyperparams_on_bf16_needs_a_wider_dtype():
    params = jnp.ones(3, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        run_updates(optax.inject_hyperparams(refimpl.adam)(), [params], params)
    tx = optax.inject_hyperparams(refimpl.adam, hyperparam_dtype=jnp.float32)(learning_rate=0.5)
    assert run_updates(tx, [params], params)[0].tolist() == [0.5] * 3


@pytest.mark.full(but=["sgd", "rowwise_adagrad"])
@each_optimizer
def test_empty_scalar_and_none_leaves(factory):
    tx = factory(0.5)
    params = {
        "empty": jnp.ones((0, 4)),
        "flat": jnp.ones((2, 0)),
        "scalar": 1.0,
        "none": None,
        "no": {},
    }
    for run in (lambda p: run_steps(tx, p, [p]), lambda p: run_updates(tx, [p], p)):
        new, _ = run(params)
        assert jax.tree.map(jnp.shape, new) == jax.tree.map(jnp.shape, params)
        assert new["scalar"] == pytest.approx(0.5, abs=0.01)
        assert run({})[0] == {}


@each_optimizer
def test_the_state_can_be_donated_and_keeps_its_types(factory):
    tx, params = factory(), jax.tree.map(jnp.array, PARAMS)
    types = jax.tree.map(jax.typeof, state := tx.init(params))
    _, state = jax.jit(tx.step, donate_argnums=(1, 2))(GRADS, state, params)
    assert jax.tree.map(jax.typeof, state) == types


def test_chain_and_partition_keep_the_exact_step():
    params = {"dense": {"w": random(4, 999) / 50, "b": random(5, 9)}, "table": random(6, (5, 4))}
    grads = {"dense": {"w": random(7, 999), "b": random(8, 9)}, "table": random(9, (5, 4))}
    sgd, adagradw = refimpl.sgd(0.1), refimpl.adagradw(0.1)
    groups = refimpl.partition({"dense": sgd, "table": adagradw}, lambda p: {k: k for k in p})
    tx = refimpl.chain(optax.clip(1.0), groups)
    rows, active = np.array([0, 3]), {"w": True, "b": False}
    per_step = {"rows": {"dense": None, "table": rows}, "active": {"dense": active, "table": True}}

    actual, state = run_steps(tx, params, [grads], **per_step)
    clipped = jax.tree.map(lambda g: g.clip(-1, 1), grads)
    dense, _ = run_steps(sgd, params["dense"], [clipped["dense"]], active=active)
    table, _ = run_steps(adagradw, params["table"], [clipped["table"]], rows=rows)
    assert_same_bits(actual, {"dense": dense, "table": table})
    added, optax_state = run_updates(tx, [grads], params, **per_step)
    assert_same_bits(state, optax_state)
    assert (added["dense"]["w"] != dense["w"]).any()


def test_partition_takes_plain_optax_groups():
    tx = refimpl.partition({0: refimpl.adam(), 1: optax.set_to_zero()}, {"a": 0, "b": 1})
    actual, _ = run_steps(tx, PARAMS, [GRADS])
    expected, _ = run_steps(refimpl.adam(), PARAMS["a"], [GRADS["a"]])
    assert_same_bits(actual, {"a": expected, "b": PARAMS["b"]})


def test_a_transform_is_a_pair_that_can_be_copied():
    tx = copy.deepcopy(refimpl.sgd(0.5))
    init, update = tx
    assert update(1.0, init(1.0), 1.0, value=3.0)[0] == -0.5
    assert tx.step(1.0, init(1.0), 1.0)[0] == 0.5


def test_a_chain_of_one():
    assert_same_bits(
        run_steps(refimpl.chain(refimpl.adam()), PARAMS, [GRADS])[0],
        run_steps(refimpl.adam(), PARAMS, [GRADS])[0],
    )


@pytest.mark.parametrize(
    "tx",
    [
        refimpl.chain(optax.trace(0.9), refimpl.sgd()),
        refimpl.partition({0: refimpl.sgd(), 1: optax.sgd(0.1, 0.9)}, {"a": 0, "b": 1}),
    ],
)
def test_loss_scaling_with_plain_optax_members(tx):
    with pytest.raises(ValueError, match="divide them first"):
        run_steps(tx, PARAMS, [GRADS], grad_scale=1024.0)
    params, state = run_steps(tx, PARAMS, [jax.tree.map(lambda g: g * np.inf, GRADS)], found_inf=1)
    assert_same_bits(params, PARAMS)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
