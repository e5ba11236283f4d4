"""What `max_norm` does to an embedding's weight."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from refimpl.arith import SCALARS, Arithmetic, Precision, casts
from refimpl.arith.libm import power
from refimpl.arith.loops import in_order
from refimpl.embedding import ids
from refimpl.optim.leaves import float_array
from refimpl.optim.settings import Settings


def embedding_renorm(
    weight: ArrayLike,
    input: ArrayLike,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    match: str = "cpu",
    subnormals: str = "flush",
) -> Array:
    """`torch.embedding_renorm_`: `weight` with the rows in `input` shortened to `max_norm`.

    PyTorch's `embedding_bag(max_norm=...)` leaves this in `weight`, so a port assigns it
    before each lookup.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> refimpl.embedding_renorm(jnp.array([[8.0], [8.0]]), [1], max_norm=2.0).tolist()
        [[8.0], [2.0]]
    """
    table, rows = checked_weight(weight), ids.as_int32("input", input).ravel()
    precision = Settings(match, None, None, subnormals).precision("weight", table.dtype)
    ids.require((rows < 0) | (rows >= len(table)), rows, f"ids must be in [0, {len(table)})")
    return renorm(table, rows, float(max_norm), float(norm_type), precision)


def checked_weight(weight: ArrayLike) -> Array:
    """A matrix of floats."""
    table = float_array("weight", weight)
    if table.ndim != 2 or not 0 < len(table) < ids.LARGEST:
        raise ValueError(f"weight must be 2-D with 1 to 2**31 - 2 rows, got shape {table.shape}")
    return table


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def renorm(weight: Array, rows: Array, max_norm: float, p: float, precision: Precision) -> Array:
    """Ids outside the table change nothing. As in PyTorch, gradients pass straight through."""
    return _shortened(weight, rows, max_norm, p, precision)


@renorm.defjvp
def _straight_through(
    max_norm: float, p: float, precision: Precision, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    weight, rows = primals
    return renorm(weight, rows, max_norm, p, precision), tangents[0]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _shortened(
    weight: Array, rows: Array, max_norm: float, p: float, precision: Precision
) -> Array:
    with jax.enable_x64(True):
        ar, d, old = precision.portable(), SCALARS, weight.at[rows].get(mode="clip")
        w = ar.load(old)
        norm = casts.widen(ar.store(_norm(ar, w, p, weight.dtype), weight.dtype), True)[:, None]
        scale = ar.load(d.div(d.load(max_norm), d.add(norm, d.load(1e-7))))
        scale = ar.load(ar.store(scale, weight.dtype))
        new = casts.select_bits(norm > max_norm, ar.store(ar.mul(w, scale), weight.dtype), old)
        return weight.at[rows].set(new, mode="drop", wrap_negative_indices=False)


def _norm(ar: Arithmetic, w: Array, p: float, storage: jnp.dtype) -> Array:
    """`row.norm(p)` for each row."""
    size = jnp.abs(w)
    if math.isinf(p):
        return size.max(axis=1, initial=0) if p > 0 else size.min(axis=1, initial=jnp.inf)
    if p == 2:
        return ar.sqrt(_sum_of_squares(ar, w, storage))
    if p == 0:
        return ar.load((w != 0).sum(axis=1).astype(jnp.float64))
    if p == 1:
        return in_order(ar, ar.add, size)
    total = in_order(ar, ar.add, power(ar, size, ar.load(p)))
    return power(ar, total, ar.div(ar.load(1.0), ar.load(p)))


def _sum_of_squares(ar: Arithmetic, w: Array, storage: jnp.dtype) -> Array:
    count, dim = w.shape
    if storage == jnp.float16:
        return in_order(ar, ar.add, ar.mul(w, w))
    lanes, body = 32 // ar.dtype.itemsize, dim - dim % (32 // storage.itemsize)
    blocks = w[:, :body].reshape(count, body // lanes, lanes)
    total = in_order(ar, ar.add, in_order(ar, ar.add, ar.mul(blocks, blocks)))
    # The compiler vectorised the tail's products by fours, and fused those that remain.
    unfused = dim - (dim - body) % (lanes // 2)
    total = in_order(ar, ar.add, ar.mul(w, w)[:, body:unfused], total)
    return in_order(ar, lambda total, x: ar.fma(x, x, total), w[:, unfused:], total)
