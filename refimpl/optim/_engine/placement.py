"""Where each element of a parameter falls in the loops of upstream's kernels.

Its compilers did not contract the same products in every loop, so this decides roundings.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from refimpl.optim._engine.rule import Layout
from refimpl.optim._engine.shards import Shard

_AVX2_BYTES = 32
_PER_THREAD, _BLOCK_THREADS = 4, 512

Mask = Array | None
"""Marks some elements, or none."""


class Tensor(NamedTuple):
    """A parameter as upstream's kernel sees it: whole, also when ours runs on a `shard` of it.

    Attributes:
        is_scaled: Whether its gradient comes with a `grad_scale`.
        given_tail: `in_tail`, if it is a bundle of several parameters.
    """

    dtype: np.dtype
    layout: Layout
    is_scaled: bool
    has_narrow_state: bool
    shard: Shard
    given_tail: Mask

    @property
    def size(self) -> int:
        return math.prod(self.shard.whole)

    def indices(self, dtype: DTypeLike) -> Iterator[tuple[int, Array]]:
        """For each axis in PyTorch's order, its length and each element's index along it."""
        for axis in range(len(self.shard.whole)) if self.layout is None else self.layout:
            yield self.shard.whole[axis], self.shard.index(axis, dtype)

    def in_tail(self) -> Mask:
        """In a fused CPU kernel, the elements after the last full vector."""
        if self.given_tail is not None:
            return self.given_tail
        if not (remainder := _tail_length(self.size, self.dtype)):
            return None
        # Comparing the index axis by axis cannot overflow, and works on shards.
        tail, first = jnp.asarray(True), self.size - remainder
        index_type = jnp.int32 if max(self.shard.whole, default=0) < 2**31 else jnp.int64
        for length, index in reversed(list(self.indices(index_type))):
            first, start = divmod(first, length)
            tail = (index > start) | ((index == start) & tail)
        return tail

    @property
    def is_vectorised(self) -> bool:
        """On a GPU, whether the four elements that a thread takes at a time are neighbours."""
        return self.size % _PER_THREAD == 0

    def place_in_thread(self) -> Array:
        """On a GPU, which of its thread's four each element is."""
        period, stride, index = _PER_THREAD * _BLOCK_THREADS, 1, jnp.int32(0)
        for length, along in reversed(list(self.indices(jnp.int32))):
            index += (along & period - 1) * (stride % period)
            stride *= length
        return (index if self.is_vectorised else index // _BLOCK_THREADS) & _PER_THREAD - 1

    def rounds_l2_product(self, maximize: bool) -> Mask:
        """In two of CUDA's kernels, where `weight_decay * p` is rounded before it is added."""
        return None if self.is_scaled else maximize | (self.place_in_thread() == 0)


def _tail_length(size: int, dtype: np.dtype) -> int:
    return size % (_AVX2_BYTES // dtype.itemsize)


def tail_of(shape: tuple[int, ...], dtype: np.dtype, layout: Layout) -> np.ndarray:
    """`Tensor.in_tail`, as a constant."""
    size, order = math.prod(shape), list(layout or range(len(shape)))
    tail = np.arange(size) >= size - _tail_length(size, dtype)
    return tail.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
