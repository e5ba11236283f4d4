import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import refimpl
from tests.helpers import assert_same_bits, random, run_steps

MODES = [
    {},
    {"weight_decay_mode": "decouple_global", "weight_decay": 0.5, "max_norm": 0.5},
    {"weight_decay_mode": "counter", "counter_weight_decay_mode": "adagradw", "weight_decay": 0.5},
]


@pytest.mark.full(but=["*-options0"])
@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("rows", [None, [1, 3, 1], np.array([0, 1, 0, 1, 0], bool)])
def test_rows_that_were_not_looked_up_keep_their_bits(rows, options):
    tx, table = refimpl.rowwise_adagrad(0.1, **options), random(0, (5, 4))
    table[0], table[2] = random(1, 4, kind="tiny"), [-0.0, np.inf, np.nan, 9]
    grads = random(2, (5, 4))
    if rows is None:
        grads[::2] = -0.0
    new, state = tx.step(grads, tx.init(table), table, rows=rows)
    assert np.asarray(new)[::2].tobytes() == table[::2].tobytes()
    assert (new[1::2] != table[1::2]).any(axis=1).all()
    for slot in (state.momentum1, state.prev_iter, state.row_counter):
        assert slot is None or (slot != 0).tolist() == [False, True, False, True, False]


def test_traced_ids_outside_the_table_mark_no_row():
    tx, table = refimpl.adagradw(), jnp.ones((3, 4))
    _, state = run_steps(tx, table, [table], rows=jnp.array([-1, 1, 3]))
    assert state.row_counter.tolist() == [0, 1, 0]
    error, _ = checkify.checkify(jax.jit(tx.step))(table, state, table, rows=jnp.array([3]))
    assert "outside its table" in error.get()


@pytest.mark.full(but=["shape2-*"])
@pytest.mark.parametrize(
    ("shape", "as_table"), [((), (1, 1)), ((6,), (6, 1)), ((2, 3, 4), (2, 12))]
)
def test_the_first_axis_counts_the_rows(shape, as_table):
    tx, leaf, grads = refimpl.adagradw(weight_decay=0.1), random(3, shape), random(4, shape)
    actual, state = run_steps(tx, leaf, [grads])
    expected, _ = run_steps(tx, leaf.reshape(as_table), [grads.reshape(as_table)])
    assert_same_bits(actual, expected.reshape(shape))
    assert state.momentum1.shape == shape[:1]


def test_loss_scaling():
    tx, (table, grads) = refimpl.adagradw(), random(5, (2, 3, 4))
    expected = run_steps(tx, table, [grads])
    assert_same_bits(run_steps(tx, table, [grads * 64], grad_scale=64, found_inf=0), expected)
    skipped, state = run_steps(tx, table, [grads * np.inf], grad_scale=64, found_inf=1)
    assert_same_bits(
        (skipped, state._replace(count=None)), (table, tx.init(table)._replace(count=None))
    )


def test_counters_stay_f32_in_a_narrow_precision():
    tx = refimpl.adagradw(opmath="bfloat16", state_dtype="bfloat16")
    table = jnp.ones((1, 4), jnp.bfloat16)
    _, state = run_steps(tx, table, [table] * 300)
    assert state.momentum1.dtype == jnp.bfloat16
    assert (state.row_counter[0], state.prev_iter[0], state.iter) == (300, 300, 300)


def double_model(table, gradients, lookups, lr, decay, start_iter, lower_bound, max_norm):
    """Global decay and max_norm row by row, after FBGEMM's GPU source."""
    table, sums, last = table.astype(np.float64), np.zeros(len(table)), np.zeros(len(table))
    for iteration, (grads, rows) in enumerate(zip(gradients, lookups, strict=True), start=1):
        for row in np.flatnonzero(rows):
            w, g = table[row], grads[row].astype(np.float64)
            if iteration >= start_iter:
                if last[row]:
                    w *= max(lower_bound, (1 - lr * decay) ** (iteration - last[row] - 1))
                last[row] = iteration
            sums[row] += np.mean(g * g)
            w[:] = (1 - lr * decay) * w - lr * g / (np.sqrt(sums[row]) + 1e-8)
            if max_norm and np.linalg.norm(w) > max_norm:
                w *= max_norm / np.linalg.norm(w)
    return table


@pytest.mark.full(but=["0-0-0.7-float32-*"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5), ("bfloat16", 0.05)]
)
@pytest.mark.parametrize(
    ("start_iter", "lower_bound", "max_norm"), [(0, 0, 0), (9, 0.8, 0), (0, 0, 0.7)]
)
def test_unverified_options_follow_a_double_model(
    x64, dtype, tolerance, start_iter, lower_bound, max_norm
):
    rng = np.random.default_rng(6)
    table, *gradients = rng.standard_normal((31, 10, 8)).astype(jnp.dtype(dtype))
    lookups = rng.random((30, 10)) < 0.25
    limits = {"start_iter": start_iter, "lower_bound": lower_bound, "max_norm": max_norm}
    expected = double_model(table, gradients, lookups, 0.1, 0.5, **limits)
    tx = refimpl.rowwise_adagrad(
        0.1, weight_decay=0.5, weight_decay_mode="decouple_global", **limits
    )
    step, state = jax.jit(tx.step), tx.init(table)
    for grads, rows in zip(gradients, lookups, strict=True):
        table, state = step(grads, state, table, rows=rows)
    np.testing.assert_allclose(np.asarray(table, np.float64), expected, atol=tolerance, rtol=0)
