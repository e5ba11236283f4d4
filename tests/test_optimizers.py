"""Behaviour of the dense optimizers. Their bits are checked by the goldens and live tests."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import refimpl
from refimpl.arith.dispatch import NATIVE_FROM_SIZE
from tests.helpers import assert_same_bits, random, run_steps

DENSE = {
    "adam": lambda **kw: refimpl.adam(0.01, weight_decay=0.1, amsgrad=True, **kw),
    "adamw": lambda **kw: refimpl.adamw(0.01, **kw),
    "sgd": lambda **kw: refimpl.sgd(0.01, momentum=0.9, dampening=0.1, weight_decay=0.1, **kw),
    "adagrad": lambda **kw: refimpl.adagrad(0.01, lr_decay=0.1, weight_decay=0.1, **kw),
    "rmsprop": lambda **kw: refimpl.rmsprop(0.01, momentum=0.9, centered=True, **kw),
}
LARGE = NATIVE_FROM_SIZE + 7


def from_one(tx, gradients, dtype="float32"):
    params, _ = run_steps(tx, jnp.ones(1, dtype), [jnp.full(1, g, dtype) for g in gradients])
    return float(params[0])


def test_amsgrad_takes_the_maximum_before_the_bias_correction():
    assert from_one(refimpl.adam(0.1, amsgrad=True), [1, 0.1, 0.1]) == pytest.approx(
        0.7626, abs=1e-4
    )


def test_adams_decay_is_l2():
    assert from_one(refimpl.adam(0.1, weight_decay=0.1), [0]) == pytest.approx(0.9, abs=1e-6)


def test_adagrads_eps_stands_outside_the_root():
    assert from_one(refimpl.adagrad(0.1), [1e-5]) == pytest.approx(0.900001, abs=1e-7)


def test_fp16_adam_keeps_its_eps():
    assert from_one(refimpl.adam(0.1, eps=1e-8), [0], "float16") == 1


@pytest.mark.full(but=["eager-15", "vmap-15", "constants-15", "scan-*"])
@pytest.mark.parametrize("size", [15, LARGE])
@pytest.mark.parametrize(
    "context", ["eager", "scan", "vmap", "constants", "x64", "shard_map", "export"]
)
def test_the_context_changes_no_bit(context, size):
    tx, params, gradients = DENSE["adamw"](), random(0, size), random(1, (3, size))
    expected = run_steps(tx, params, gradients)

    def train(params, gradients):
        def body(carry, grads):
            return tx.step(grads, carry[1], carry[0]), None

        return jax.lax.scan(body, (params, tx.init(params)), gradients)[0]

    def unrolled(params, gradients):
        state = tx.init(params)
        for grads in gradients:
            params, state = tx.step(grads, state, params)
        return params, state

    if context == "eager":
        actual = unrolled(params, gradients)
    elif context == "scan":
        actual = jax.jit(train)(params, gradients)
    elif context == "vmap":
        batch = jax.jit(jax.vmap(train, (0, None)))(np.stack([params, params]), gradients)
        actual = jax.tree.map(lambda x: x[1], batch)
    elif context == "constants":
        actual = jax.jit(lambda: unrolled(params, gradients))()
    elif context == "x64":
        with jax.enable_x64(True):
            actual = jax.jit(train)(params, gradients)
    elif context == "shard_map":
        mesh, whole = jax.make_mesh((1,), ("devices",)), PartitionSpec()
        sharded = jax.shard_map(train, mesh=mesh, in_specs=whole, out_specs=whole)
        with jax.set_mesh(mesh):
            actual = jax.jit(sharded)(params, gradients)
    else:
        exported = jax.export.export(jax.jit(train), platforms=["tpu", "cuda", "cpu", "rocm"])
        actual = exported(params, gradients).call(params, gradients)
    assert_same_bits(actual, expected)


@pytest.mark.full(but=["sgd-*", "rmsprop-15"])
@pytest.mark.parametrize("size", [15, LARGE])
@pytest.mark.parametrize("name", DENSE)
def test_the_callers_product_is_not_fused_into_the_kernel(name, size):
    tx, (params, a, b) = DENSE[name](), random(2, (3, size))
    _, state = run_steps(tx, params, [a])
    actual = jax.jit(lambda a, b, state: tx.step(a * b, state, params * a))(a, b, state)
    assert_same_bits(actual, jax.jit(tx.step)(a * b, state, params * a))


@pytest.mark.full(but=["adam-float32-*"])
@pytest.mark.parametrize("kind", ["tiny", "special"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_hardware_and_portable_arithmetic_agree(x64, name, dtype, kind):
    tx, (params, *gradients) = DENSE[name](), random(3, (3, LARGE), dtype, kind)
    state = tx.init(params)
    portable = jax.jit(jax.vmap(tx.step, (0, None, None)))
    for grads in gradients:
        expected = jax.tree.map(lambda x: x[0], portable(grads[None], state, params))
        params, state = jax.jit(tx.step)(grads, state, params)
        assert_same_bits((params, state), expected)


def test_subnormals_flush_unless_kept():
    gradients = [np.full(1, 1e-37, np.float32)]
    averages = [
        np.asarray(run_steps(refimpl.adam(subnormals=mode), np.ones(1, "f"), gradients)[1].exp_avg)
        for mode in ("flush", "keep")
    ]
    assert_same_bits(averages, [np.zeros(1, "f"), gradients[0] * np.float32(0.1)])


@pytest.mark.full(but=["bfloat16"])
@pytest.mark.parametrize("opmath", ["float64", jnp.float32, "bfloat16"])
def test_opmath_is_the_precision_of_each_operation(opmath):
    bf16, work = jnp.dtype("bfloat16"), jnp.dtype(opmath).type
    p, g = random(4, (2, 300), "bfloat16")
    tx = refimpl.adagrad(0.3, eps=0.01, opmath=opmath, state_dtype="float32")
    actual, state = run_steps(tx, p, [g])
    total = g.astype(work) * g.astype(work)
    expected = p.astype(work) - work(0.3) * g.astype(work) / (np.sqrt(total) + work(0.01))
    assert_same_bits((actual, state.sum), (expected.astype(bf16), total.astype(np.float32)))
    assert not jax.config.jax_enable_x64


@pytest.mark.full(but=["16"])
@pytest.mark.parametrize("size", [16, NATIVE_FROM_SIZE])
def test_double_opmath_without_x64_is_the_double_kernel_rounded_once(size):
    p, g = random(5, (2, size))
    actual, _ = run_steps(DENSE["adamw"](opmath="float64"), p, [g])
    with jax.enable_x64(True):
        expected, _ = run_steps(DENSE["adamw"](), p.astype(np.float64), [g.astype(np.float64)])
    assert_same_bits(actual, np.asarray(expected).astype(np.float32))


def test_f32_state_of_bf16_weights_is_not_rounded():
    p, *gradients = random(6, (4, 32), "bfloat16")
    _, narrow = run_steps(refimpl.adam(state_dtype=jnp.float32), p, gradients)
    _, wide = run_steps(refimpl.adam(), p.astype("f"), [g.astype("f") for g in gradients])
    assert_same_bits(narrow, wide)


@pytest.mark.parametrize("mask", [{"w": True, "b": False}, lambda p: {k: k == "w" for k in p}])
def test_mask_switches_the_decay_off(mask):
    w, b, g = random(7, (3, 9))
    actual, _ = run_steps(refimpl.adamw(0.1, mask=mask), {"w": w, "b": [b]}, [{"w": g, "b": [g]}])
    decayed, _ = run_steps(refimpl.adamw(0.1), w, [g])
    undecayed, _ = run_steps(refimpl.adamw(0.1, weight_decay=0), b, [g])
    assert_same_bits(actual, {"w": decayed, "b": [undecayed]})


@pytest.mark.full(but=["layout1"])
@pytest.mark.parametrize("layout", list(itertools.permutations(range(3)))[1::2])
def test_layout_puts_the_tail_where_pytorch_has_it(layout):
    params, *gradients = random(8, (30, 3, 7, 3))
    expected, _ = run_steps(
        DENSE["sgd"](), params.transpose(layout), [g.transpose(layout) for g in gradients]
    )
    actual, state = run_steps(DENSE["sgd"](layout=layout), params, gradients)
    assert_same_bits(actual.transpose(layout), expected)
    _, unaware = run_steps(DENSE["sgd"](), params, gradients)
    assert (unaware.momentum_buffer != state.momentum_buffer).any()


@pytest.mark.full(but=["*-15"])
@pytest.mark.parametrize("size", [15, LARGE])
@pytest.mark.parametrize("how", ["active", "traced", "none", "found_inf"])
def test_a_skipped_leaf_keeps_its_bits_and_its_step(how, size):
    tx = DENSE["adamw"]()
    params = {"a": random(9, size, "bfloat16", "tiny"), "b": random(10, 3)}
    grads = jax.tree.map(jnp.ones_like, params)
    state = tx.init(params)
    if how == "active":
        new = tx.step(grads, state, params, active={"a": False, "b": True})
    elif how == "traced":
        new = jax.jit(tx.step)(grads, state, params, active={"a": False, "b": True})
    elif how == "none":
        new = tx.step(grads | {"a": None}, state, params)
    else:
        new = jax.jit(tx.step)(grads, state, params, found_inf=1.0)
    assert_same_bits((new[0]["a"], new[1].exp_avg["a"]), (params["a"], state.exp_avg["a"]))
    assert (new[1].count, new[1].step) == (1, {"a": 0, "b": int(how != "found_inf")})


def test_every_form_of_a_hyperparameter_reaches_the_kernel_as_its_double():
    params, *gradients = random(11, (20, 200))
    rate = 0.0123456789

    def result(learning_rate):
        return run_steps(refimpl.adamw(learning_rate), params, gradients)[0]

    exact, narrowed = result(rate), result(float(np.float32(rate)))
    assert (exact != narrowed).any()
    for form in (refimpl.tabulated([rate]), refimpl.double(rate), np.array([rate])):
        assert_same_bits(result(form), exact)
    for form in (jnp.float32(rate), lambda count: jnp.float32(rate)):
        assert_same_bits(result(form), narrowed)
    tx = refimpl.adamw(1.0)
    assert_same_bits(run_steps(tx, params, gradients, learning_rate=refimpl.double(rate))[0], exact)


@pytest.mark.parametrize(
    "schedule", [refimpl.tabulated([1, 0.5, 0.25]), lambda count: 0.5 ** jnp.minimum(count, 2)]
)
def test_schedules_start_at_zero_and_a_table_holds_its_last_value(schedule):
    assert from_one(refimpl.sgd(schedule), [1, 1, 1, 1]) == 1 - 1 - 0.5 - 0.25 - 0.25


def test_update_misses_only_where_no_addition_can_hit():
    tx, params, grads = refimpl.sgd(0.1), random(12, 5000) * np.float32(0.02), random(13, 5000)
    exact, state = tx.step(grads, tx.init(params), params)
    updates, update_state = jax.jit(tx.update)(grads, tx.init(params), params)
    assert_same_bits(update_state, state)
    exact, updates = np.asarray(exact), np.asarray(updates)
    missed = params + updates != exact
    assert 0 < missed.mean() < 0.5
    for side in (-np.inf, np.inf):
        assert (params + np.nextafter(updates, np.float32(side)) != exact)[missed].all()
    assert (np.abs(params + updates - exact) <= np.spacing(np.abs(updates))).all()


def test_update_leaves_unchanged_weights_alone_and_has_the_gradients_dtype():
    tx, params = refimpl.sgd(0.0), jnp.array([-0.0, 0.0, jnp.inf, 1.5], jnp.bfloat16)
    updates, _ = tx.update(jnp.ones(4), tx.init(params), params)
    assert updates.dtype == jnp.float32
    assert_same_bits(optax.apply_updates(params, updates), params)


@pytest.mark.parametrize("size", [1 << 20, (1 << 20) + 3])
def test_a_donated_adamw_step_holds_no_extra_buffer(size):
    tx, params = refimpl.adamw(), jnp.zeros(size)
    step = jax.jit(
        lambda params, state, grads: tx.step(grads, state, params), donate_argnums=(0, 1)
    )
    compiled = step.lower(params, tx.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096
