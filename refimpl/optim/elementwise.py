"""What PyTorch's fused CPU kernels have in common."""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refimpl.arith import SCALARS, Arithmetic
from refimpl.optim.rule import Doubles, Inputs, Layout, Rule, Slots

_AVX2_BYTES = 32

Tail = Array | None
"""Marks the elements after the last full vector, if there are any."""


@dataclasses.dataclass(frozen=True)
class ElementwiseRule(Rule):
    """Loads, unscales and stores, so that `formula` holds only the optimizer's arithmetic."""

    maximize: bool

    @property
    @abc.abstractmethod
    def slot_names(self) -> tuple[str, ...]:
        """The state tensors, each with the parameter's shape."""

    @abc.abstractmethod
    def formula(
        self, ar: Arithmetic, p: Array, g: Array, slots: Slots, c: Doubles, tail: Tail
    ) -> tuple[Array, Slots]:
        """The new parameter and slots. `c` holds the `scalars`, still as doubles."""

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.slot_names, shape)

    def init(self, param: Array, dtype: np.dtype | None, hyper: Doubles) -> Slots:
        return {name: jnp.zeros_like(param, dtype or param.dtype) for name in self.slot_names}

    def apply(
        self, ar: Arithmetic, stored: tuple[Array, Slots], inputs: Inputs, layout: Layout
    ) -> tuple[Array, Slots]:
        param, slots = stored
        g = inputs.unscaled_grad(ar)
        p, new = self.formula(
            ar,
            ar.load(param),
            -g if self.maximize else g,
            {name: ar.load(slot) for name, slot in slots.items()},
            inputs.scalars,
            _scalar_tail(param, layout),
        )
        return ar.store(p, param.dtype), {n: ar.store(new[n], slots[n].dtype) for n in slots}


def in_tail(tail: Tail, scalar_loop: Array, vector_loop: Array) -> Array:
    """Choose by loop: upstream's compiler did not fuse the same product in both."""
    return vector_loop if tail is None else jnp.where(tail, scalar_loop, vector_loop)


def with_l2_decay(ar: Arithmetic, g: Array, p: Array, c: Doubles) -> Array:
    """`g + weight_decay * p`, which upstream skips at a decay of 0, even if `p` is infinite."""
    if "weight_decay" not in c:
        return g
    return jnp.where(c["weight_decay"] != 0, ar.fma(p, ar.load(c["weight_decay"]), g), g)


def step_as_double(step: Array) -> Array:
    """PyTorch counts steps in an f32, which stops at 2**24."""
    return SCALARS.load(jnp.minimum(step, 2**24))


def _scalar_tail(param: Array, layout: Layout) -> Tail:
    axes = range(param.ndim) if layout is None else layout
    remainder = param.size % (_AVX2_BYTES // param.dtype.itemsize)
    if not remainder:
        return None
    # Comparing the index axis by axis cannot overflow, and works on shards.
    tail = jnp.ones(param.shape, bool)
    first = param.size - remainder
    for axis in reversed(axes):
        first, start = divmod(first, param.shape[axis])
        index_type = jnp.int32 if param.shape[axis] < 2**31 else jnp.int64
        index = lax.broadcasted_iota(index_type, param.shape, axis)
        tail = (index > start) | ((index == start) & tail)
    return tail
