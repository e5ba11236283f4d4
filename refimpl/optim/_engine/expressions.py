"""Expressions that upstream rounds in one way for some elements, and in another for the rest.

Each selects the operands of a single FMA. A result that is selected afterwards, XLA:CPU would
compute twice, from a copy.
"""

import jax.numpy as jnp
from jax import Array

from refimpl.arith import Arithmetic
from refimpl.optim._engine.constants import Constants
from refimpl.optim._engine.placement import Mask

Product = tuple[Array, Array]


def sum_of_products(
    ar: Arithmetic,
    first: Product,
    second: Product,
    *,
    fuse_second: Mask | bool = None,
    unless: tuple[Array, Array] | None = None,
) -> Array:
    """`fma(*first, mul(*second))`, and the other way round where `fuse_second`.

    `unless` is a condition, and the value that is copied instead if it holds.
    """
    fused, rounded = _either(fuse_second, second, first), _either(fuse_second, first, second)
    operands = *fused, ar.mul(*rounded)
    if unless is None:
        return ar.fma(*operands)
    return ar.fma(*_either(unless[0], (ar.copy(unless[1]), ar.load(1.0), ar.load(-0.0)), operands))


def multiply_add(ar: Arithmetic, a: Array, b: Array, c: Array, *, rounded: Mask = None) -> Array:
    """`fma(a, b, c)`, but with the product rounded first where `rounded`."""
    if rounded is None:
        return ar.fma(a, b, c)
    copied = ar.load(-0.0), ar.load(1.0), ar.add(c, ar.mul(a, b))
    return ar.fma(*_either(rounded, copied, (a, b, c)))


def l2_decay(ar: Arithmetic, g: Array, p: Array, c: Constants, *, rounded: Mask = None) -> Array:
    """`fma(p, weight_decay, g)`, which upstream skips at a decay of 0, even if `p` is infinite."""
    if "weight_decay" not in c:
        return g
    return c.if_set("weight_decay", multiply_add(ar, p, c.weight_decay, g, rounded=rounded), g)


def lerp(ar: Arithmetic, start: Array, end: Array, weight: Array, *, in_tail: Mask) -> Array:
    """`torch.lerp`: `fma(weight, end - start, start)`, or from a weight of 0.5 back from `end`."""
    one = ar.load(1.0)
    near_start = jnp.abs(weight) < 0.5
    # The two differ in the sign of zero, at a weight of 1.
    (from_end,) = _either(in_tail, (-ar.sub(one, weight),), (ar.sub(weight, one),))
    slope, base = _either(near_start, (weight, start), (from_end, end))
    return ar.fma(slope, ar.sub(end, start), base)


def maximum(ar: Arithmetic, peak: Array, x: Array, *, drops_nan: Mask | bool = None) -> Array:
    """The larger one. A NaN in `x` spreads, except where `drops_nan`."""
    rises = ar.less(peak, x)
    (rises,) = _either(drops_nan, (rises,), (rises | jnp.isnan(x),))
    return jnp.where(rises, x, ar.copy(peak))


def _either(
    mask: Mask | bool, marked: tuple[Array, ...], others: tuple[Array, ...]
) -> tuple[Array, ...]:
    if mask is None or isinstance(mask, bool):
        return marked if mask else others
    return tuple(jnp.where(mask, a, b) for a, b in zip(marked, others, strict=True))
