"""Recovering the tree of a black-box sum, and running it."""

import functools
import itertools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from parity.identify import NoOrderError, recover_sum
from refimpl import reductions
from tests.helpers import assert_same_bits, cancelling


def in_turn(x):
    return functools.reduce(operator.add, x)


def assert_reproduces(found, function, length, dtype="float32"):
    x = cancelling(7, (30, length), [1], dtype)
    expected = np.array([function(row) for row in x]).astype(dtype)
    assert_same_bits(reductions.sum(x, 1, order=found.order, subnormals=found.subnormals), expected)


@pytest.mark.full(but=["sum-300-float32-*", "sum-77-*"])
@pytest.mark.parametrize(
    ("function", "length", "dtype", "name", "accumulator"),
    [
        (np.sum, 300, "float32", "NumPy's pairwise sum", None),
        # More ones than these dtypes can count.
        (np.sum, 2200, "float16", "NumPy's pairwise sum", None),
        (np.sum, 300, "bfloat16", "Sequential()", "bfloat16"),
        (lambda x: x.sum(dtype=float), 77, "float32", "NumPy's pairwise sum", "float64"),
        (jnp.sum, 77, "float32", "XLA:CPU's windows of 32", None),
    ],
)
def test_libraries(function, length, dtype, name, accumulator):
    found = recover_sum(function, length, dtype=dtype)
    assert (found.equals, found.order.accumulator) == ([name], accumulator)
    assert found.subnormals == ("flush" if function is jnp.sum or dtype == "float16" else "keep")
    assert_reproduces(found, function, length, dtype)


def test_a_known_order_is_named_for_the_shape_that_it_ran_on():
    function = jax.jit(lambda x: reductions.sum(x, 0, order=reductions.H100))
    assert recover_sum(function, (77, 4), 0).equals[0] == "TorchCUDA(multiprocessors=132)"


@pytest.mark.full(but=["0"])
@pytest.mark.parametrize("seed", range(2))
def test_a_random_tree_with_random_roundings(seed):
    rng, pairs = np.random.default_rng(seed), []
    alive = list(range(77))
    while len(alive) > 1:
        gone = alive.pop(rng.integers(len(alive)))
        pairs.append((rng.choice(alive), gone, rng.choice(["float64", "float32", "float64"])))

    def function(x):
        x = x.astype(float)
        for kept, gone, dtype in pairs:
            x[kept] = (x[kept] + x[gone]).astype(dtype)
        return x[alive[0]]

    found = recover_sum(function, 77)
    assert not found.equals
    assert sorted(found.tree.dtypes[:-1]) == sorted(dtype for *_, dtype in pairs[:-1])
    assert_reproduces(found, function, 77)


def test_an_exact_sum_has_no_tree():
    found = recover_sum(math.fsum, 20)
    assert (found.order, found.tree, found.equals) == (reductions.Exact(), None, ["Exact()"])


def kahan(x):
    total = error = np.float32(0)
    for term in x:
        corrected = term - error
        total, error = total + corrected, (total + corrected - total) - corrected
    return total


def truncating(x):
    def add(a, b):
        near = a + b
        return np.nextafter(near, 0 * near) if abs(float(near)) > abs(float(a) + float(b)) else near

    return functools.reduce(add, x)


def varying(x, calls=itertools.count()):  # noqa: B008
    return in_turn(np.random.default_rng(next(calls)).permutation(x))


@pytest.mark.parametrize(
    "function",
    [
        kahan,
        truncating,
        varying,
        np.mean,
        lambda x: in_turn(np.sort(x)),
        lambda x: in_turn(x[:-1]),
        # No probe takes this branch: only the random data does.
        lambda x: in_turn(x[::-1] if len(np.unique(x)) > 4 else x),
    ],
)
def test_what_is_no_fixed_tree_is_refused(function):
    with pytest.raises(NoOrderError):
        recover_sum(function, 20)


def test_fused_additions_are_drawn_but_not_claimed():
    def matrix_unit(x):
        total = 0.0
        for block in x.astype(float).reshape(-1, 4):
            terms = np.append(block, total)
            unit = 2.0 ** (np.frexp(abs(terms).max())[1] - 25)
            total = float(np.float32((np.trunc(terms / unit) * unit).sum()))
        return total

    with pytest.raises(NoOrderError, match="up to 5 terms") as caught:
        recover_sum(matrix_unit, 20)
    assert caught.value.tree.expression("float32") == (
        "(((((0 + 1 + 2 + 3) + 4 + 5 + 6 + 7) + 8 + 9 + 10 + 11) + 12 + 13 + 14 + 15)"
        " + 16 + 17 + 18 + 19)"
    )
    assert "fused" in str(caught.value.tree)


def test_drawings():
    tree = recover_sum(lambda x: in_turn(x[:18:2]) + in_turn(x[1:18:2]) + x[19] + x[18], 20).tree
    assert str(tree).splitlines() == [
        "+",
        "├─ 0 + 2 + ... + 16",
        "├─ 1 + 3 + ... + 17",
        "└─ 19 + 18",
    ]
    (axes,) = tree.plot().axes
    assert len(axes.collections[0].get_segments()) == 2 * 19
    assert [label.get_text() for label in axes.get_xticklabels()][-3:] == ["17", "19", "18"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="2 to 65,536 terms"):
        recover_sum(np.sum, 10**6)
    with pytest.raises(ValueError, match="pass the axis"):
        recover_sum(lambda x: x.sum(0), (4, 4))
    with pytest.raises(ValueError, match="dtype must be"):
        recover_sum(np.sum, 4, dtype=int)


def test_an_explicit_order_describes_itself():
    expression = "(float32((0 + 3) + 1) + (2 + 4))"
    description = reductions.Explicit(expression, "float64").describe((2, 5, 3), 1)
    assert (description.tree, description.depth) == (expression, 3)
    assert description.error_bound == pytest.approx(2 * 2.0**-24)


def test_an_explicit_order_runs_what_describe_gives():
    x = cancelling(0, (3, 41, 2), [1])
    order = reductions.Explicit(reductions.Pairwise().describe(41).tree)
    assert_same_bits(
        reductions.var(x, 1, order=order), reductions.var(x, 1, order=reductions.Pairwise())
    )
    with pytest.raises(ValueError, match="adds 41 terms, not 3"):
        reductions.sum(x, 0, order=order)


@pytest.mark.parametrize(
    "expression", ["", "0 + 1", "(0 + 0)", "(0 + 2)", "(0 + 1 + 2)", "((0 + 1)", "(0 * 1)"]
)
def test_an_explicit_order_refuses(expression):
    with pytest.raises(ValueError, match="each position from 0 once"):
        reductions.Explicit(expression)
