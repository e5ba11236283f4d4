"""Carries a lookup's batch and output gradient through `jax.grad`, as a small float gradient.

A table's gradient is those two, not an array of the table's size. JAX gives a gradient the type
of its parameter, so the parameter is a slot of zeros with room for them, and ids travel as
pairs of 16-bit numbers, which floats hold exactly.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from refimpl.arith import casts
from refimpl.embedding.ids import poisoned

_MIXER = 0x9E3779B1


class GradientSlot(nnx.Param):
    """Zeros, whose gradient is what `refimpl.nn.Optimizer` needs for the tables' step."""


class Sparse(NamedTuple):
    """Each array has a first axis of ranks.

    Attributes:
        grad_out: `(ranks, samples or ids, width)`.
        offsets: For each feature, where its bags end: `(ranks, features, samples)`. With
            variable batch sizes, all count as one feature. All are -1 if the batch was refused.
    """

    grad_out: Any
    indices: Array
    offsets: Array
    scales: Array | None


def encoded(sparse: Sparse) -> dict[str, Array]:
    """As floats, with a checksum."""
    floats = {
        "grad_out": sparse.grad_out,
        "indices": _halves(sparse.indices),
        "offsets": _halves(sparse.offsets),
        "checksum": _checksum(sparse.indices, sparse.offsets),
    }
    return floats | ({} if sparse.scales is None else {"scales": sparse.scales})


def decoded(floats: dict[str, Array]) -> tuple[Sparse, Array, Array]:
    """The inverse of `encoded`; whether it is intact; and whether there was no lookup at all."""
    indices, offsets = _whole(floats["indices"]), _whole(floats["offsets"])
    is_intact = (floats["checksum"] == _checksum(indices, offsets)).all()
    # A penalty on all parameters adds to each number, and too little to move the checksum.
    is_intact &= (floats["offsets"] == _halves(offsets)).all()
    sparse = Sparse(floats["grad_out"], indices, offsets, floats.get("scales"))
    return sparse, is_intact, (floats["checksum"] == 0).all()


def _halves(x: Array) -> Array:
    return jnp.stack([x >> 16, x & 0xFFFF], axis=-1).astype(jnp.float32)


def _whole(halves: Array) -> Array:
    halves = halves.astype(jnp.int32)
    return halves[..., 0] << 16 | halves[..., 1]


def _checksum(indices: Array, offsets: Array) -> Array:
    """Not linear, so it shows if gradients were added, averaged or scaled. It is never 0."""
    words = jnp.concatenate([indices, offsets.reshape(len(offsets), -1)], axis=1)
    mixed = words.astype(jnp.uint32) + jnp.arange(words.shape[1], dtype=jnp.uint32)[None] * 65537
    return ((scrambled(mixed).sum(axis=1, dtype=jnp.uint32) >> 9) + 2**23).astype(jnp.float32)


def scrambled(words: Array) -> Array:
    """A hash of each uint32."""
    for _ in range(2):
        words *= jnp.uint32(_MIXER)
        words ^= words >> 15
    return words


@jax.custom_vjp
def tapped(out: Array, slots: dict[str, Array], batch: Sparse) -> Array:
    """`out`, or NaN if the slots are not zeros.

    The gradient of `slots` is `batch` with the gradient of `out`, padded to fit.
    """
    return poisoned((slots["checksum"] != 0).any(), out)


def _forward(out: Array, slots: dict[str, Array], batch: Sparse) -> tuple[Array, tuple]:
    (ranks, ids), samples = batch.indices.shape, batch.offsets.shape[2]
    room = *slots["indices"].shape[:2], slots["offsets"].shape[2]
    if ranks != room[0] or ids > room[1] or samples > room[2]:
        raise ValueError(
            f"to train, a batch must fit ranks={room[0]}, max_ids={room[1]} and "
            f"batch_size={room[2]}; this one has {ranks}, {ids} and {samples}"
        )
    return tapped(out, slots, batch), (slots, batch)


def _backward(saved: tuple, grad_out: Array) -> tuple[Array, dict[str, Array], None]:
    slots, batch = saved
    room = slots["grad_out"]
    rows = casts.promote_half(grad_out).reshape(len(room), -1, room.shape[2])
    ends = _padded(batch.offsets, slots["offsets"], axis=2)
    is_given = jnp.arange(ends.shape[2])[None, None] < batch.offsets.shape[2]
    sparse = Sparse(
        _padded(rows, room),
        _padded(batch.indices, slots["indices"]),
        jnp.where(is_given, ends, batch.offsets[:, :, -1:]),
        None if batch.scales is None else _padded(batch.scales, slots["scales"]),
    )
    return grad_out, encoded(sparse), None


def _padded(x: Array, like: Array, axis: int = 1) -> Array:
    widths = [(0, like.shape[i] - x.shape[i] if i == axis else 0) for i in range(x.ndim)]
    return jnp.pad(x, widths)


tapped.defvjp(_forward, _backward)
