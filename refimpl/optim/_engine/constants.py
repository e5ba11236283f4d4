"""How a formula reads its hyperparameters, and the scalars that were derived from them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from refimpl.arith import Arithmetic
from refimpl.optim._engine.rule import Doubles, is_set


@dataclasses.dataclass(frozen=True)
class Constants:
    """`c.eps` is the double `eps`, as `convert` gives it. Flags are left as they are.

    `"weight_decay" in c` is false where the hyperparameter is 0 at every step.
    """

    doubles: Doubles
    convert: Callable[[str, Array], Any] = lambda _, x: x

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        value = self.doubles[name]
        return value if value.dtype == jnp.bool_ else self.convert(name, value)

    def __contains__(self, name: str) -> bool:
        return name in self.doubles

    def rounded_by(self, ar: Arithmetic) -> "Constants":
        """The same, as operands of `ar`."""
        return Constants(self.doubles, lambda _, x: ar.load(x))

    def is_set(self, name: str) -> Array:
        """Whether a hyperparameter is not 0 at this step."""
        return jnp.asarray(name in self and is_set(self.doubles, name))

    def if_set(self, name: str, then: Array, otherwise: Array) -> Array:
        """Upstream's `if weight_decay != 0`."""
        flag = is_set(self.doubles, name)
        return then if flag is True else jnp.where(flag, then, otherwise)
