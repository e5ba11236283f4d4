import dataclasses
import math
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from parity import compare
from refimpl import reductions
from refimpl.reductions import (
    H100,
    Compensated,
    Exact,
    Order,
    Pairwise,
    Sequential,
    TorchCPU,
    Triton,
)
from tests import rational
from tests.helpers import DTYPES, assert_same_bits, cancelling, random

FUNCTIONS = ["sum", "mean", "var", "std", "norm"]


@dataclasses.dataclass(frozen=True)
class BackwardsInThrees(Order):
    def tree(self, terms):
        return terms[::-1].blocks(3).fold(axis=1).rounded(jnp.bfloat16).pairs()


def true_sum(row):
    return sum(map(Fraction, row.astype(np.float64)))


def run_tree(tree, row):
    """Python is the calculator for a drawn tree."""
    code = re.sub(r"\b\d+\b", r"x[\g<0>]", tree)
    return eval(code, {"x": row, "bfloat16": lambda x: np.float32(jnp.bfloat16.dtype.type(x))})


@pytest.mark.full(but=["float32"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_exact_sum_is_correctly_rounded_in_any_order(x64, dtype):
    a, b, c = (x[np.isfinite(x.astype(float))][:3000] for x in rational.operands(0, dtype))
    x = np.stack([a, b, np.roll(a, 1), c, -np.roll(a, 1)], axis=1)
    expected = np.array([rational.rounded(true_sum(row), dtype, keep=True) for row in x])
    for terms in x, np.random.default_rng(0).permuted(x, axis=1):
        assert_same_bits(reductions.sum(terms, 1, order=Exact()), expected.astype(dtype))


def test_the_exact_sum_of_special_values():
    big, inf = np.finfo(np.float32).max, np.inf
    rows = [
        [-0.0] * 3,
        [-0.0, 0, -0.0],
        [big, big, -big],
        [big, big, 1],
        [inf, -big, 1],
        [inf, -inf, 1],
    ]
    x = np.array([*rows, [np.nan, 1, 1], [-inf, big, big]], np.float32)
    expected = np.array([-0.0, 0, big, inf, inf, np.nan, np.nan, -inf], np.float32)
    assert_same_bits(reductions.sum(x, 1, order=Exact()), expected)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "most"), [("float32", 1), ("float64", 4)])
def test_the_other_exact_functions_are_within_their_bounds(x64, dtype, most):
    x = (random(0, (60, 50), dtype, "offset") + 10.0 ** np.arange(-50, 10)[:, None]).astype(dtype)
    rows = [list(map(Fraction, row.astype(float))) for row in x]
    variances = [(sum(t * t for t in row) - sum(row) ** 2 / 50) / 49 for row in rows]
    truth = {
        "mean": [sum(row) / 50 for row in rows],
        "var": variances,
        "std": list(map(rational.root, variances)),
        "norm": [rational.root(sum(t * t for t in row)) for row in rows],
    }
    for name, values in truth.items():
        expected = np.array([rational.rounded(value, dtype, True) for value in values], dtype)
        found = compare.difference(
            expected, np.asarray(getattr(reductions, name)(x, 1, order=Exact()))
        )
        assert found is None or found.max_ulp <= most, name


def test_the_textbook_orders_have_their_textbook_bounds():
    n, u = 1000, 2.0**-24
    gamma = lambda k: k * u / (1 - k * u)  # noqa: E731
    textbook = {
        Sequential(): gamma(n - 1),
        Pairwise(): gamma(10),
        Compensated(): u + gamma(n - 1) ** 2,
    }
    # Each of these small terms is lost on its own, which comes close to the worst case.
    x = np.concatenate(
        [cancelling(0, (20, n), [1]), [[1] + [0.99 * u] * (n - 1)]], dtype=np.float32
    )
    worst = {}
    for order, bound in textbook.items():
        assert order.describe(n).error_bound == pytest.approx(bound, rel=1e-4)
        pairs = zip(np.asarray(reductions.sum(x, 1, order=order)), x, strict=True)
        worst[order] = max(
            abs(Fraction(float(y)) - true_sum(row)) / true_sum(abs(row)) for y, row in pairs
        )
        assert worst[order] <= bound
    assert worst[Sequential()] > 0.98 * textbook[Sequential()]
    assert (Sequential().describe(n).depth, Pairwise().describe(n).depth) == (n - 1, 10)


def test_compensation_keeps_an_infinity():
    assert reductions.sum(jnp.array([1, jnp.inf, 1]), order=Compensated()) == jnp.inf


@pytest.mark.parametrize("order", [TorchCPU(), H100, Triton(1, 64, 1), BackwardsInThrees()])
def test_an_order_computes_the_tree_that_it_draws(order):
    x = cancelling(0, (203,), [0])
    description = order.describe(x.shape)
    assert_same_bits(reductions.sum(x, order=order), run_tree(description.tree, x))
    nesting = np.cumsum([{"(": 1, ")": -1}.get(char, 0) for char in description.tree])
    assert description.depth == nesting.max()
    rounds_to_half = isinstance(order, BackwardsInThrees)
    expected = description.depth * 2.0**-24 + rounds_to_half * 2.0**-8
    assert description.error_bound == pytest.approx(expected, rel=1e-3)


def test_a_large_shape_is_described_without_its_tree():
    description = TorchCPU().describe((2, 1 << 17), 1)
    assert (description.tree, description.depth) == (None, 15 * 3 + 3 + 7)


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [
        ("float32", "float64"),
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("float32", "float16"),
    ],
)
def test_the_accumulator_is_selectable(dtype, accumulator):
    x = cancelling(0, (50, 40), [1], dtype)
    total = x[:, 0].astype(accumulator)
    for column in x.T[1:]:
        total = total + column.astype(accumulator)
    actual = reductions.sum(x, 1, order=Sequential(), accumulator=accumulator)
    assert_same_bits(actual, total.astype(dtype))


@pytest.mark.full(but=["sum"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_jit_and_vmap_change_no_bit(name):
    """The caller's product must not fuse with the sums, and vmap takes the portable arithmetic."""
    x, y = (random(seed, (2, 5, 1024), kind="wide") for seed in (0, 1))

    def reduce(x):
        return getattr(reductions, name)(x, -1, keepdims=True)

    expected = np.stack([reduce(example) for example in x * y])
    assert expected.shape == (2, 5, 1)
    assert_same_bits(jax.jit(lambda x, y: reduce(x * y))(x[0], y[0]), expected[0])
    assert_same_bits(jax.vmap(reduce)(x * y), expected)


@pytest.mark.full(but=["float32"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_hardware_and_the_portable_arithmetic_agree_on_zeros_and_subnormals(dtype):
    x = np.stack([random(0, (64, 1024), dtype, "tiny"), np.full((64, 1024), -0.0, dtype)], 1)
    x[0] = random(0, (2, 1024), dtype, "special")
    for order in TorchCPU(), Pairwise():
        reduce = lambda x, order=order: reductions.sum(x, 2, order=order)  # noqa: E731
        assert_same_bits(reduce(x), jax.vmap(reduce)(x[None])[0])
        assert np.signbit(reduce(x)[1, 1]) == (order == Pairwise())


@pytest.mark.full(but=["sum-*", "std-*"])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (reductions.sum, jnp.sum),
        (reductions.mean, jnp.mean),
        (reductions.var, lambda x, axis: jnp.var(x, axis, ddof=1)),
        (reductions.std, lambda x, axis: jnp.std(x, axis, ddof=1)),
        *(
            (
                lambda x, axis, p=p: reductions.norm(x, axis, ord=p),
                lambda x, axis, p=p: jnp.linalg.vector_norm(x, axis=axis, ord=p),
            )
            for p in (1, 2, math.inf)
        ),
    ],
)
def test_first_and_second_derivatives(ours, plain):
    def derivatives(reduce):
        gradient = jax.grad(lambda x: (reduce(x, (0, 2)) ** 2).sum())
        return jax.jit(lambda x: jax.jvp(gradient, [x], [x[::-1]]))(
            random(0, (2, 3, 2), kind="offset")
        )

    np.testing.assert_allclose(derivatives(ours), derivatives(plain), rtol=1e-4, atol=1e-5)


def test_subgradients_are_zero_where_a_root_is():
    for reduce in reductions.norm, reductions.std:
        assert not jax.grad(reduce)(jnp.zeros(3)).any()


def test_the_program_grows_with_the_logarithm_of_the_length():
    def size(order, length):
        x = jax.ShapeDtypeStruct((length,), jnp.float32)
        return len(jax.jit(lambda x: reductions.sum(x, order=order)).lower(x).as_text())

    for order in TorchCPU(), H100, Sequential(), Pairwise(), Exact():
        assert size(order, 2**28 - 3) < 3 * size(order, 2**19 - 3), order


def test_compare_gives_errors_and_bias():
    x = np.array([[2**24, 1, 1, 1], [1, 2, 3, 4], [3e38, 3e38, -3e38, 0]], np.float32)
    errors = reductions.compare(x, {"plain": Sequential(), "exact": Exact()}, 1)
    assert dataclasses.astuple(errors["plain"]) == (2, 1.0, -1.0, 2 / 3, 1)
    assert dataclasses.astuple(errors["exact"]) == (0, 0.0, 0.0, 0.0, 0)
    (wide,) = reductions.compare(
        x, [Sequential()], 1, function="mean", accumulator="float64"
    ).values()
    assert wide.differing == 0


@dataclasses.dataclass(frozen=True)
class Unfinished(Order):
    def tree(self, terms):
        return terms.blocks(2).fold()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: reductions.sum(x, 2), ValueError, "axis 2 is out of range"),
        (lambda x: reductions.sum(x, (1, -1)), ValueError, "names an axis twice"),
        (lambda x: reductions.sum(x, 0.5), TypeError, "axis must be None, an integer"),
        (lambda x: reductions.sum(x.astype(int)), TypeError, "x is int32"),
        (lambda x: reductions.sum(np.ones(2)), TypeError, "x is float64"),
        (lambda x: reductions.sum(x, order="pairwise"), TypeError, "order must be a hashable"),
        (lambda x: reductions.sum(x, order=Unfinished()), TypeError, "a single term"),
        (lambda x: reductions.sum(x, accumulator=int), ValueError, "accumulator must be"),
        (lambda x: reductions.norm(x, ord=3), ValueError, "ord must be 1, 2 or"),
        (lambda x: reductions.norm(x[:0], ord=math.inf), ValueError, "empty axis"),
        (lambda x: reductions.var(x, correction=x[0, 0]), TypeError, "correction must be"),
        (lambda x: reductions.compare(x, [], function="max"), ValueError, "function must be"),
        (lambda x: TorchCPU(threads=0), ValueError, "threads must be a positive integer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((2, 3)))


def rearranged(seed, x):
    """The same drawn slices, transposes and reshapes, on terms or on a NumPy array."""
    rng = np.random.default_rng(seed)
    for _ in range(3):
        size = math.prod(x.shape)
        first = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        second = math.gcd(size // first, 6)
        x = x.reshape(first, second, -1).transpose(*rng.permutation(3))
        x = x[tuple(slice(rng.integers(n // 4 + 1), None, rng.choice([1, 1, 2])) for n in x.shape)]
        x = x[tuple(slice(None, None, rng.choice([1, 1, -1])) for _ in x.shape)]
    return x


@dataclasses.dataclass(frozen=True)
class Rearranged(Order):
    seed: int

    def tree(self, terms):
        return rearranged(self.seed, terms).fold(1).fold(-1).fold()


@pytest.mark.full(but=["0", "3"])
@pytest.mark.parametrize("seed", range(8))
def test_terms_rearrange_as_arrays_do(seed):
    x = random(seed, [(720,), (2, 720), (720, 3), (2, 720, 3)][seed % 4], kind="wide")
    axis = x.shape.index(720)
    chosen = np.moveaxis(x, axis, 0)[rearranged(seed, np.arange(720))]
    for along in 1, 1, 0:
        chosen = np.cumsum(chosen, along).take(-1, along)
    assert_same_bits(reductions.sum(x, axis, order=Rearranged(seed)), chosen)


@pytest.mark.parametrize("first", [None, "float64"])
def test_a_float64_accumulator_and_the_default_are_compiled_apart(first):
    x = np.float32([2**24, 1, 1, 1, 1] + [0] * bool(first))
    for accumulator in (first, "float64", None):
        total = reductions.sum(x, order=reductions.Sequential(), accumulator=accumulator)
        assert total == 2**24 + (4 if accumulator else 0)
