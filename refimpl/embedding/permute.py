"""FBGEMM's `permute_multi_embedding`."""

import functools
import itertools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from refimpl.arguments import float_array
from refimpl.arith import Precision, kernel
from refimpl.optim._engine.settings import Settings

# For each input, the width of each feature; for each output, its features as (input, index).
Widths = tuple[tuple[int, ...], ...]
Plan = tuple[tuple[tuple[int, int], ...], ...]


def permute_multi_embedding(
    pooled_embs: Sequence[ArrayLike],
    keys: Sequence[Sequence[Hashable]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[Hashable]],
    *,
    match: str = "cpu",
    subnormals: str = "flush",
) -> list[Array]:
    """Regroup the columns of pooled embeddings by feature, as FBGEMM's op of this name does.

    It takes what `kt_regroup_arguments` takes. The gradients of a feature that is used several
    times are added in the order of `groups`; that of an unused feature is zero.

    Args:
        pooled_embs: Arrays of shape `(batch, sum(lengths[i]))`, of one dtype.
        keys: The features in each input.
        lengths: Their widths.
        groups: The features of each output.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> pooled = [jnp.array([[1.0, 2.0, 3.0]]), jnp.array([[4.0]])]
        >>> keys, lengths = [["a", "b"], ["c"]], [[1, 2], [1]]
        >>> outputs = refimpl.permute_multi_embedding(pooled, keys, lengths, [["c", "a"], ["b"]])
        >>> [output.tolist() for output in outputs]
        [[[4.0, 1.0]], [[2.0, 3.0]]]
    """
    inputs = [float_array(f"pooled_embs[{i}]", x) for i, x in enumerate(pooled_embs)]
    if not inputs or len(lengths) != len(inputs) or [*map(len, keys)] != [*map(len, lengths)]:
        raise ValueError("keys and lengths must list the same features, for each of pooled_embs")
    widths = tuple(tuple(map(int, row)) for row in lengths)
    for i, (array, row) in enumerate(zip(inputs, widths, strict=True)):
        expected = (*inputs[0].shape[:1], sum(row)), inputs[0].dtype
        if (array.shape, array.dtype) != expected or min(row, default=0) < 0:
            raise ValueError(
                f"pooled_embs[{i}] must be {expected[1]}{list(expected[0])} for the lengths {row}, "
                f"got {array.dtype}{list(array.shape)}"
            )
    places = {key: (i, j) for i, row in enumerate(keys) for j, key in enumerate(row)}
    if len(places) != sum(map(len, keys)):
        raise ValueError("keys names a feature twice")
    for key in itertools.chain.from_iterable(groups):
        if key not in places:
            raise ValueError(f"groups names {key!r}, which is not in keys")
    if not all(map(len, groups)):
        raise ValueError("each of groups must name at least one feature")
    plan = tuple(tuple(places[key] for key in group) for group in groups)
    precision = Settings(match, None, None, subnormals).precision("pooled_embs", inputs[0].dtype)
    return _permute(widths, plan, precision, inputs)


def _split(array: Array, widths: Sequence[int]) -> list[Array]:
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [array[:, start:end] for start, end in edges]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _permute(widths: Widths, plan: Plan, precision: Precision, inputs: list[Array]) -> list[Array]:
    features = list(map(_split, inputs, widths))
    return [jnp.concatenate([features[i][j] for i, j in group], axis=1) for group in plan]


def _forward(
    widths: Widths, plan: Plan, precision: Precision, inputs: list[Array]
) -> tuple[list[Array], None]:
    return _permute(widths, plan, precision, inputs), None


@kernel(0)
def _sum(precision: Precision, a: Array, b: Array) -> Array:
    ar = precision.portable()
    return ar.store(ar.add(ar.load(a), ar.load(b)), a.dtype)


def _backward(
    widths: Widths, plan: Plan, precision: Precision, _: None, grads: list[Array]
) -> tuple[list[Array] | None]:
    if not grads:
        return (None,)
    sums: dict[tuple[int, int], Array] = {}
    for group, grad in zip(plan, grads, strict=True):
        for place, piece in zip(group, _split(grad, [widths[i][j] for i, j in group]), strict=True):
            if place in sums:
                piece = _sum(precision, sums[place], piece)
            sums[place] = piece

    def gradient(i: int) -> Array:
        zeros = functools.partial(jnp.zeros, dtype=grads[0].dtype)
        pieces = [sums.get((i, j), zeros((len(grads[0]), n))) for j, n in enumerate(widths[i])]
        return jnp.concatenate(pieces, axis=1) if pieces else zeros((len(grads[0]), 0))

    return ([gradient(i) for i in range(len(widths))],)


_permute.defvjp(_forward, _backward)
