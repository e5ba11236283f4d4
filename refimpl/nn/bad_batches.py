"""Carries the news of a bad batch from a lookup to the optimizer, inside the gradient.

Under `jit` a lookup cannot raise, and gives NaN. The optimizer must tell that NaN from any other,
and a variable for it would change what checkpoints hold. So the gradient says it: that of tables
has negative offsets, and that of a bag's weight is infinite throughout, with signs that no
overflow would give. Both survive a cast, a scale and a sum with finite gradients.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from refimpl.arguments import scalar
from refimpl.arith import casts
from refimpl.nn.sparse_gradient import scrambled


def is_bad_batch(grads: Any) -> Array:
    """Whether a lookup of `refimpl.nn` refused the ids or offsets behind these gradients.

    `Optimizer` and `TrainState` then skip the step. Return this from your step to count them.

    Example:
        >>> import jax, jax.numpy as jnp, refimpl
        >>> def loss(weight, ids):
        ...     return refimpl.nn.embedding_bag(ids, weight).sum()
        >>> grads = jax.jit(jax.grad(loss))(jnp.ones((3, 2)), jnp.array([[0, 7]]))
        >>> print(refimpl.nn.is_bad_batch(grads))
        True
    """
    return _any_of(_reports(grads))


def whether_to_skip(grads: Any, bad_batch: Any, *more: Array) -> Array | None:
    """The flag for a step, or `None` if the step is known to be taken."""
    given = scalar("bad_batch", bad_batch, bool)
    flags = [*_reports(grads), *more, *([] if given is None else [given])]
    if not flags:
        return None
    skip = _any_of(flags)
    return skip if isinstance(skip, jax.core.Tracer) or skip else None


def warn_if_known(skip: Array | None) -> None:
    """Outside `jit` a skipped step can say so itself."""
    if skip is not None and not isinstance(skip, jax.core.Tracer):
        warnings.warn("the batch was bad, so this step is skipped", stacklevel=3)


def _any_of(flags: list[Array]) -> Array:
    """Inside `shard_map`, of any device: all must skip the same steps."""
    found = jnp.stack(flags).any() if flags else jnp.zeros((), bool)
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(found.astype(jnp.int32), axes) > 0 if axes else found


def unless(skip: Array | None, new: Any, old: Any) -> Any:
    """The tree `new` or, if the step is skipped, the bits of `old`."""

    if skip is None:
        return new

    def choose(new: Any, old: Any) -> Any:
        if hasattr(new, "dtype") and jnp.issubdtype(new.dtype, jnp.floating) and new.itemsize > 1:
            return casts.select_bits(skip, jnp.asarray(old, new.dtype), jnp.asarray(new))
        return jnp.where(skip, old, new)

    return jax.tree.map(choose, new, old)


@jax.custom_vjp
def reporting(weight: Array, is_bad: Array) -> Array:
    """`weight`, whose gradient tells `is_bad_batch` of a bad batch."""
    return weight


def _backward(is_bad: Array, grad: Array) -> tuple[Array, None]:
    return casts.select_bits(is_bad, _mark(grad), grad), None


reporting.defvjp(lambda weight, is_bad: (weight, is_bad), _backward)


def _mark(grad: Array) -> Array:
    rows, columns = (lax.broadcasted_iota(jnp.uint32, grad.shape[-2:], axis) for axis in (0, 1))
    is_negative = scrambled(scrambled(rows + 1) + columns) >> 31 == 1
    return jnp.where(is_negative, -jnp.inf, jnp.inf).astype(grad.dtype)


def _reports(grads: Any) -> list[Array]:
    flags = []
    for node in jax.tree.leaves(grads, is_leaf=_is_bags_weight):
        if _is_bags_weight(node):
            flags += [_is_all_nan(grad) for grad in jax.tree.leaves(node) if grad.size]
    for path, grad in jax.tree.leaves_with_path(grads):
        # Flax's variables and boxes add a last key of their own.
        keys = jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")
        parent, name = ["", *keys.split("/")][-2:]
        if (parent, name) == ("slots", "offsets"):
            flags.append(jnp.any(grad[..., 0] < 0))
        elif name != "kernel" and jnp.ndim(grad) > 1 and grad.size and grad.dtype in casts.FLOATS:
            flags.append(_is_marked(grad))
    return flags


def bags_weight(weight: Array) -> nnx.Param:
    """A parameter whose gradient counts as a report also if it is NaN throughout.

    Other uses of the weight get the bad lookup's NaN, and may add it to every row of the mark.
    """
    return nnx.Param(weight, is_bags_weight=True)


def _is_bags_weight(node: Any) -> bool:
    return isinstance(node, nnx.Variable) and "is_bags_weight" in node.get_metadata()


@jax.jit
def _is_all_nan(grad: Array) -> Array:
    return _if_suspect(grad, lambda: jnp.isnan(grad).all(axis=(-2, -1)).any())


@jax.jit
def _is_marked(grad: Array) -> Array:
    """Another use of the weight may have added NaN to some rows, but one must be whole."""

    def search() -> Array:
        agrees = grad == _mark(grad)
        is_possible = (agrees | jnp.isnan(grad)).all(axis=(-2, -1))
        return (is_possible & agrees.all(axis=-1).any(axis=-1)).any()

    return _if_suspect(grad, search)


def _if_suspect(grad: Array, search: Callable[[], Array]) -> Array:
    if any(jax.typeof(grad).sharding.spec):  # An axis that is `Explicit` cannot be indexed.
        return search()
    # One element spares a good batch the pass over the whole gradient.
    is_suspect = ~jnp.isfinite(grad[..., 0, 0]).all()
    return lax.cond(is_suspect, search, lambda: is_suspect)
