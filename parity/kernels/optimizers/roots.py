"""Replays a for-loop or foreach optimizer with the roots that `torch.sqrt` gave upstream.

The recorder notes where each root lay, beside the nearest one. With that and nothing else
changed, a replay must be exact, so no other fault can pass for the root's.
"""

import collections
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from parity.kernels.optimizers.optimizer import ROOT_ERROR
from refimpl.arith import casts
from refimpl.optim._engine.constants import Constants
from refimpl.optim._engine.rule import Doubles, Slots
from refimpl.optim._engine.tensor_ops import TensorOps
from refimpl.optim._engine.transform import Adapter, Transform


@dataclasses.dataclass(frozen=True)
class _RecordedRoots(TensorOps):
    errors: Array

    def sqrt(self, a: Array) -> Array:
        ar, dtype = self.ar, self.tensor.dtype
        nearest = casts.to_bits(ar.store(super().sqrt(a), dtype))
        # MKL is within 1 ULP. A trace that says otherwise fails.
        error = jnp.sign(ar.store(self.errors, dtype)).astype(nearest.dtype)
        return ar.load(casts.from_bits(nearest + error, dtype))


@functools.cache
def _with_errors(base: Any) -> Any:
    """The rule `base` with one more slot, which brings the errors in."""

    class WithErrors(base):
        state_type = collections.namedtuple("State", [*base.state_type._fields, ROOT_ERROR])  # type: ignore[misc]

        @property
        def slot_names(self) -> tuple[str, ...]:
            return (*super().slot_names, ROOT_ERROR)

        def init(self, param: Array, dtype: np.dtype | None, hyper: Doubles) -> Slots:
            return super().init(param, dtype, hyper) | {ROOT_ERROR: jnp.zeros_like(param)}

        def operations(
            self, ops: TensorOps, p: Array, g: Array, slots: Slots, c: Constants
        ) -> tuple[Array, Slots]:
            errors = slots[ROOT_ERROR]
            p, new = super().operations(_RecordedRoots(**vars(ops), errors=errors), p, g, slots, c)
            return p, new | {ROOT_ERROR: errors}

    return WithErrors


def with_recorded_roots(tx: Transform) -> Adapter:
    """`tx`, which now takes the roots' errors in the field `root_error` of its state."""
    adapter: Any = tx._adapter
    kind = _with_errors(adapter.rule.__class__)
    return dataclasses.replace(adapter, rule=kind(**vars(adapter.rule)))
