"""`sum`, `mean`, `var`, `std` and `norm`: their arguments and their derivatives."""

import math
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from refimpl.arguments import float_array, float_dtype, keeps_subnormals
from refimpl.arith import casts, kernel
from refimpl.reductions._engine.problem import Axis, Problem, checked_axes
from refimpl.reductions.order import Order
from refimpl.reductions.torch_cpu import TorchCPU

_DEFAULT = TorchCPU()
_NORMS = {1: "norm1", 2: "norm2", math.inf: "norminf"}


def sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    order: Order = _DEFAULT,
    accumulator: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Array:
    """The sum, in the dtype of `x`. By default, `torch.sum` on one CPU thread.

    Args:
        order: The sequence of additions.
        accumulator: The precision of each addition, instead of the order's own. It does not
            change the tree.
        subnormals: `"keep"` is PyTorch's default behaviour, and slower.

    Example:
        >>> import jax.numpy as jnp
        >>> from refimpl import reductions
        >>> x = jnp.array([2.0**24, 1, 1, 1])
        >>> for order in reductions.Sequential(), reductions.Pairwise(), reductions.Exact():
        ...     print(int(reductions.sum(x, order=order)) - 2**24)
        0
        2
        4
    """
    return reduce("sum", x, axis, keepdims, order, accumulator, subnormals)


def mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    order: Order = _DEFAULT,
    accumulator: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Array:
    """`torch.mean`. The options are those of `sum`."""
    return reduce("mean", x, axis, keepdims, order, accumulator, subnormals)


def var(
    x: ArrayLike,
    axis: Axis = None,
    *,
    correction: float = 1,
    keepdims: bool = False,
    order: Order = _DEFAULT,
    accumulator: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Array:
    """`torch.var`, which divides by `n - 1` by default, where `jnp.var` divides by `n`."""
    return reduce("var", x, axis, keepdims, order, accumulator, subnormals, correction)


def std(
    x: ArrayLike,
    axis: Axis = None,
    *,
    correction: float = 1,
    keepdims: bool = False,
    order: Order = _DEFAULT,
    accumulator: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Array:
    """`torch.std`: the root of `var`, taken before that is rounded to the dtype."""
    return reduce("std", x, axis, keepdims, order, accumulator, subnormals, correction)


def norm(
    x: ArrayLike,
    axis: Axis = None,
    *,
    ord: float = 2,
    keepdims: bool = False,
    order: Order = _DEFAULT,
    accumulator: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Array:
    """`torch.linalg.vector_norm`, for an `ord` of 1, 2 or `math.inf`."""
    return reduce(norm_name("ord", ord), x, axis, keepdims, order, accumulator, subnormals)


def norm_name(argument: str, value: Any) -> str:
    """The `Problem.function` of a norm."""
    if not isinstance(value, numbers.Real) or value not in _NORMS:
        raise ValueError(f"{argument} must be 1, 2 or math.inf, got {value!r}")
    return _NORMS[float(value)]


def reduce(
    function: str,
    x: ArrayLike,
    axis: Axis,
    keepdims: bool,
    order: Order,
    accumulator: DTypeLike | None,
    subnormals: str,
    correction: float = 1,
) -> Array:
    """Any of the above, by its `Problem.function`."""
    x = float_array("x", x)
    if not isinstance(order, Order) or not isinstance(order, Hashable):
        raise TypeError(f"order must be a hashable Order, such as TorchCPU(); got {order!r}")
    if not isinstance(correction, numbers.Real) or not math.isfinite(correction):
        raise TypeError(f"correction must be a finite number, known before jit; got {correction!r}")
    axes, working = checked_axes(axis, x.ndim), float_dtype("accumulator", accumulator)
    keep = keeps_subnormals(subnormals)
    problem = Problem(function, x.shape, axes, x.dtype, working, keep, float(correction))
    if function == "norminf" and not problem.length:
        raise ValueError(f"the inf norm of an empty axis is undefined: x has shape {x.shape}")
    result = _reduce(order, problem, x)
    return jnp.expand_dims(result, axes) if keepdims else result


@kernel(0, 1)
def _compute(order: Order, problem: Problem, x: Array) -> Array:
    is_norm = problem.function.startswith("norm")
    if not x.size:
        value = 0 if is_norm or problem.function == "sum" else jnp.nan
        return jnp.full(problem.result_shape, value, x.dtype)
    if problem.function == "norminf" or (is_norm and problem.length == 1):
        # As integers, NaNs are the largest, and subnormals survive.
        return casts.from_bits(casts.magnitude_bits(x).max(problem.axes), x.dtype)
    return order._compute(problem.arrange(x), problem).reshape(problem.result_shape)


_reduce = jax.custom_jvp(_compute, nondiff_argnums=(0, 1))


@_reduce.defjvp
def _derivative(order: Order, problem: Problem, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """PyTorch's formulas and subgradients, in JAX's own arithmetic."""
    (x,), (tangent,) = primals, tangents
    result, working = _reduce(order, problem, x), jnp.promote_types(x.dtype, jnp.float32)
    y = jnp.expand_dims(result, problem.axes).astype(working)
    change = (tangent.astype(working) * _slope(problem, x.astype(working), y)).sum(problem.axes)
    return result, change.astype(x.dtype)


def _slope(problem: Problem, x: Array, result: Array) -> Array | float:
    def over_result(numerator: Array) -> Array:
        return jnp.where(result == 0, 0, numerator / jnp.where(result == 0, 1, result))

    if problem.function in ("sum", "mean"):
        return 1 / max(problem.length, 1) if problem.function == "mean" else 1.0
    if problem.is_variance:
        deviations = x - x.mean(problem.axes, keepdims=True)
        half = deviations / max(0, problem.length - problem.correction)
        return 2 * half if problem.function == "var" else over_result(half)
    if problem.function == "norminf":
        is_largest = ((jnp.abs(x) == result) | jnp.isnan(x)).astype(x.dtype)
        return jnp.sign(x) * is_largest / is_largest.sum(problem.axes, keepdims=True)
    return jnp.sign(x) if problem.function == "norm1" else over_result(x)
