"""What PyTorch's optimizers have in common, so that a rule holds only its own arithmetic."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refimpl.arith import SCALARS, Arithmetic
from refimpl.optim._engine.constants import Constants
from refimpl.optim._engine.placement import Tensor
from refimpl.optim._engine.rule import Doubles, Inputs, Layout, Rule, Slots, Stored, is_set
from refimpl.optim._engine.shards import Shard


@dataclasses.dataclass(frozen=True)
class ElementwiseRule(Rule):
    """Loads, unscales and stores around `formula`."""

    maximize: bool

    @property
    def can_bundle(self) -> bool:
        return not self.build.on_gpu

    @property
    @abc.abstractmethod
    def slot_names(self) -> tuple[str, ...]:
        """The state tensors, each with the parameter's shape. None depends on a later one."""

    @abc.abstractmethod
    def constants(self, h: Constants, t: Any) -> dict[str, Any]:
        """What upstream derives from the hyperparameters once for a tensor, at its step `t`."""

    @abc.abstractmethod
    def formula(
        self, ar: Arithmetic, p: Array, g: Array, state: Slots, c: Constants, tensor: Tensor
    ) -> Stored:
        """The new parameter, and the slots that change.

        At a step whose momentum is 0, `c` has none.
        """

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.slot_names, shape)

    def init(self, param: Array, dtype: np.dtype | None, hyper: Doubles) -> Slots:
        return {name: jnp.zeros_like(param, dtype or param.dtype) for name in self.slot_names}

    def scalars(self, hyper: Doubles, step: Array, previous: Array) -> Doubles:
        """It also takes a vector of steps."""
        if "momentum" in hyper and "momentum_buffer" not in self.slot_names:
            raise ValueError(
                "a per-step momentum needs a buffer: build the optimizer with a non-zero momentum"
            )
        # PyTorch counts steps in an f32, which stops at 2**24.
        return hyper | self._derived(hyper, SCALARS.load(jnp.minimum(step, 2**24)), step)

    def _derived(self, hyper: Doubles, t: Array, step: Array) -> Doubles:
        return self.constants(Constants(hyper), t)

    def apply(self, ar: Arithmetic, stored: Stored, inputs: Inputs, layout: Layout) -> Stored:
        param, slots = stored
        is_narrow = any(slot.dtype.itemsize < param.dtype.itemsize for slot in slots.values())
        shard = inputs.shard or Shard({}, param.shape, param.shape)
        is_scaled = inputs.grad_scale is not None
        tensor = Tensor(param.dtype, layout, is_scaled, is_narrow, shard, inputs.tail)
        g, p = inputs.unscaled_grad(ar), ar.load(param)
        g, state = -g if self.maximize else g, {name: ar.load(x) for name, x in slots.items()}

        def stepped(doubles: Doubles) -> Stored:
            new_p, new = self.formula(ar, p, g, state, Constants(doubles).rounded_by(ar), tensor)
            return new_p, {
                name: new[name] if name in new else ar.copy(state[name]) for name in state
            }

        new = stepped(inputs.scalars)
        if momentum_may_pause(inputs.scalars):
            plain = stepped({name: x for name, x in inputs.scalars.items() if name != "momentum"})
            in_use = inputs.scalars["momentum"] != 0
            new = jax.tree.map(lambda a, b: jnp.where(in_use, a, b), new, plain)
        return ar.store(new[0], param.dtype), {
            n: ar.store(new[1][n], slots[n].dtype) for n in slots
        }


def momentum_may_pause(scalars: Doubles) -> bool:
    """Whether there is a momentum, of which only the running program knows that it is not 0."""
    return "momentum" in scalars and is_set(scalars, "momentum") is not True
