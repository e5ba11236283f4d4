import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import refimpl
from tests.helpers import assert_same_bits, random

ROWS = jnp.array([[1.0], [5.0], [9.0]])


def with_gradient(grad_out, weight, ids, offsets=None, **options):
    out, backward = jax.vjp(lambda w: refimpl.embedding_bag(ids, w, offsets, **options), weight)
    return out, backward(grad_out)[0]


def test_a_tie_in_max_mode_goes_to_the_first_row():
    _, grad = with_gradient(jnp.ones((1, 1)), jnp.ones((3, 1)), [[2, 0, 1]], mode="max")
    assert grad.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_padding_row_gets_no_gradient(mode):
    ids = np.array([1] * 800 + [0, 2])
    out, grad = with_gradient(jnp.ones((3, 1)), ROWS, ids, [0, 400, 801], mode=mode, padding_idx=1)
    assert (out.ravel().tolist(), grad.ravel().tolist()) == ([0, 1, 9], [1, 0, 1])


@pytest.mark.parametrize(("mode", "expected"), [("sum", 6), ("mean", 3), ("max", 5)])
def test_the_last_offset_ends_the_last_bag(mode, expected):
    out, grad = with_gradient(
        jnp.ones((1, 1)), ROWS, [0, 1, 2], [0, 2], mode=mode, include_last_offset=True
    )
    assert (out.item(), grad[2].item()) == (expected, 0)


@pytest.mark.full
def test_padding_jit_and_vmap_change_no_bit():
    weight, grad_out = random(0, (7, 5)), random(1, (3, 5))
    ids, offsets = np.random.default_rng(2).integers(0, 7, 90), np.array([0, 30, 30, 90])
    expected = with_gradient(grad_out, weight, ids, offsets[:-1])
    run = functools.partial(with_gradient, include_last_offset=True)
    assert_same_bits(
        jax.jit(run)(grad_out, weight, np.pad(ids, (0, 40), constant_values=-9), offsets), expected
    )
    batch = jax.vmap(run, (None, None, 0, None))(grad_out, weight, np.stack([ids, ids]), offsets)
    assert_same_bits(jax.tree.map(lambda x: x[1], batch), expected)

    in_order = np.zeros_like(weight)
    np.add.at(in_order, ids, np.repeat(grad_out, np.diff(offsets), axis=0))
    by_order = {
        o: run(grad_out, weight, ids, offsets, mode="sum", gradient_order=o)[1]
        for o in ("input", "torch")
    }
    assert_same_bits(by_order["input"], in_order)
    assert (by_order["torch"] != in_order).any()


@pytest.mark.parametrize(
    ("ids", "offsets", "bags"), [([], [0, 0], 2), ([], [], 0), (np.zeros((2, 0), int), None, 2)]
)
def test_no_ids(ids, offsets, bags):
    out, grad = with_gradient(jnp.ones((bags, 1)), ROWS, ids, offsets)
    assert_same_bits((out, grad), (jnp.zeros((bags, 1)), jnp.zeros_like(ROWS)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": [0, 3]}, r"ids must be in \[0, 3\): found 3 at position 1"),
        ({"input": [-1, 0]}, "found -1 at position 0"),
        ({"input": [0.0, 1.0]}, "input must be integers"),
        ({"input": np.array([0, 2**32])}, "4294967296, which does not fit"),
        ({"input": [[0, 1]]}, "offsets must be None"),
        ({"input": [[[0]]]}, "1-D or 2-D"),
        ({"offsets": None}, "needs offsets"),
        ({"offsets": [1]}, "offsets must start at 0.*found 1 at position 0"),
        ({"offsets": [0, 2, 1]}, "found 1 at position 2"),
        ({"offsets": [0, 3]}, "within the 2 ids"),
        ({"offsets": [], "include_last_offset": True}, "hold the last offset"),
        ({"weight": jnp.ones(3)}, "weight must be 2-D"),
        ({"weight": jnp.ones((3, 1), int)}, "weight is int32"),
        ({"mode": "min"}, "mode must be"),
        ({"per_sample_weights": jnp.ones(2)}, "needs mode='sum'"),
        ({"per_sample_weights": jnp.ones(3), "mode": "sum"}, "must have input's shape"),
        ({"per_sample_weights": jnp.ones(2, "f2"), "mode": "sum"}, "must have weight's dtype"),
        ({"offsets": [[0]]}, r"offsets must be 1-D.*\(1, 1\)"),
        ({"padding_idx": 3}, "padding_idx must be in"),
        ({"mode": "max", "scale_grad_by_freq": True}, "takes neither"),
        ({"match": "tpu"}, "match must be one of"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        refimpl.embedding_bag(**{"input": [0, 1], "weight": ROWS, "offsets": [0]} | changes)


@pytest.mark.full(but=["ids0-*", "ids2-*"])
@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [([0, 3], [0], "found 3"), ([0, 2**32], [0], "ids must be in"), ([0, 1], [1], "offsets must")],
)
def test_bad_input_under_jit(x64, ids, offsets, message):
    run, arguments = (
        jax.jit(with_gradient),
        (jnp.ones((1, 1), "f"), ROWS, np.array(ids), np.array(offsets)),
    )
    out, grad = run(*arguments)
    assert np.isnan(out).all()
    assert not grad.any()
    assert message in checkify.checkify(run)(*arguments)[0].get()


def test_the_permute_gives_an_unused_feature_no_gradient():
    def total(pooled):
        outputs = refimpl.permute_multi_embedding([pooled], ["abc"], [[1, 2, 1]], ["ca", "a"])
        return sum(output.sum() for output in outputs)

    assert jax.jit(jax.grad(total))(jnp.ones((1, 4))).tolist() == [[2, 0, 0, 1]]


@pytest.mark.parametrize(
    ("keys", "lengths", "groups", "message"),
    [
        (["ab"], [[1]], ["a"], "same features"),
        (["ab"], [[1, 1]], ["a"], r"must be float32\[1, 2\]"),
        (["aa"], [[1, 2]], ["a"], "twice"),
        (["ab"], [[1, 2]], ["z"], "'z', which is not in keys"),
    ],
)
def test_bad_permutes(keys, lengths, groups, message):
    with pytest.raises(ValueError, match=message):
        refimpl.permute_multi_embedding([jnp.ones((1, 3))], keys, lengths, groups)


def test_no_derivative_is_silently_zero():
    def loss(weight):
        return jax.checkpoint(lambda w: refimpl.embedding_bag([[0, 1]], w, mode="sum").sum() ** 2)(
            weight
        )

    assert jax.grad(loss)(ROWS).ravel().tolist() == [12, 12, 0]
    with pytest.raises(TypeError, match="only once"):
        jax.grad(lambda weight: jax.grad(loss)(weight).sum())(ROWS)
    assert jax.grad(lambda w: refimpl.embedding_renorm(w, [0, 1], 2.0).sum())(ROWS).sum() == 3


@pytest.mark.full(but=["special-True"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["special", "tiny"])
def test_hardware_and_portable_arithmetic_agree(kind, weighted):
    """Bags of one show whether the first term was really added to +0."""
    rng, weight = np.random.default_rng(3), random(4, (600, 8), kind=kind)
    offsets = np.cumsum([0, *rng.choice([1, 1, 2, 20], 199)])
    ids, grad_out = rng.integers(0, 600, offsets[-1] + 1), random(5, (200, 8), kind=kind)
    scales = random(6, len(ids), kind="special") if weighted else None

    def run(weight, grad_out):
        options = {"mode": "sum", "per_sample_weights": scales, "gradient_order": "input"}
        return with_gradient(grad_out, weight, ids, offsets, **options)

    portable = jax.vmap(run)(weight[None], grad_out[None])
    assert_same_bits(run(weight, grad_out), jax.tree.map(lambda x: x[0], portable))
