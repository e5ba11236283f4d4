"""How far each order lands from the exact result, on a user's own tensor."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from refimpl.reductions import functions
from refimpl.reductions._engine.problem import Axis
from refimpl.reductions.exact import Exact
from refimpl.reductions.order import Order

_FUNCTIONS = {name: getattr(functions, name) for name in ("sum", "mean", "var", "std", "norm")}


@dataclasses.dataclass(frozen=True)
class Errors:
    """Distances from the exact results, counted in floats of the input's dtype.

    Attributes:
        bias_ulp: The mean of the signed distances. Positive is too large.
        differing: The share of the results that are not the exact one.
        not_finite: How many of those involve an infinity or a NaN. They have no distance.
    """

    max_ulp: int
    mean_ulp: float
    bias_ulp: float
    differing: float
    not_finite: int


def compare(
    x: ArrayLike,
    orders: Iterable[Order] | Mapping[Any, Order],
    axis: Axis = None,
    *,
    function: str = "sum",
    accumulator: DTypeLike | None = None,
    **options: Any,
) -> dict[Any, Errors]:
    """The errors of each order, under its key in `orders` or else under itself.

    Args:
        function: `sum`, `mean`, `var`, `std` or `norm`.
        options: Further options of that function. Subnormals are kept unless you say otherwise.

    Example:
        >>> import jax.numpy as jnp
        >>> from refimpl.reductions import Pairwise, Sequential, compare
        >>> x = jnp.array([2.0**24, 1, 1, 1])
        >>> [errors.bias_ulp for errors in compare(x, [Sequential(), Pairwise()]).values()]
        [-2.0, -1.0]
    """
    if function not in _FUNCTIONS:
        raise ValueError(f"function must be one of {', '.join(_FUNCTIONS)}; got {function!r}")
    reduce, options = _FUNCTIONS[function], {"subnormals": "keep"} | options
    exact = np.ravel(reduce(x, axis, order=Exact(), **options))
    if not exact.size:
        raise ValueError(f"an array of shape {np.shape(x)} has no results to compare")
    named = orders if isinstance(orders, Mapping) else {order: order for order in orders}
    return {
        key: _errors(
            np.ravel(reduce(x, axis, order=order, accumulator=accumulator, **options)), exact
        )
        for key, order in named.items()
    }


def _errors(results: np.ndarray, exact: np.ndarray) -> Errors:
    ours, theirs = _rank(results), _rank(exact)
    infinity = _rank(np.array([jnp.inf], exact.dtype))[0]
    finite = (abs(ours) < infinity) & (abs(theirs) < infinity)
    differs = (ours != theirs) & ((abs(ours) <= infinity) | (abs(theirs) <= infinity))
    # As Python's integers, since two doubles can lie more than 2**63 apart.
    distances = list(ours[finite].astype(object) - theirs[finite].astype(object)) or [0]
    sizes = [abs(distance) for distance in distances]
    mean, bias = sum(sizes) / len(sizes), sum(distances) / len(sizes)
    return Errors(max(sizes), mean, bias, float(differs.mean()), int((differs & ~finite).sum()))


def _rank(x: np.ndarray) -> np.ndarray:
    """The position among all floats, counted from zero."""
    bits = x.view(f"int{8 * x.itemsize}")
    magnitude = (bits & np.iinfo(bits.dtype).max).astype(np.int64)
    return np.where(bits < 0, -magnitude, magnitude)
