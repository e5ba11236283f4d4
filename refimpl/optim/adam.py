"""`torch.optim.Adam` and `torch.optim.AdamW`, fused."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from refimpl.arith import SCALARS, Arithmetic
from refimpl.arith.libm import power
from refimpl.optim.elementwise import ElementwiseRule, Tail, in_tail, step_as_double, with_l2_decay
from refimpl.optim.hyper import Hyperparameter, check_range
from refimpl.optim.rule import Doubles, Slots
from refimpl.optim.settings import Settings
from refimpl.optim.transform import Transform, from_rule


class AdamState(NamedTuple):
    """`count` numbers the calls, for schedules. The other fields are trees like the parameters."""

    count: Array  # type: ignore[assignment]
    step: optax.Params
    exp_avg: optax.Params
    exp_avg_sq: optax.Params
    max_exp_avg_sq: optax.Params | None


@dataclasses.dataclass(frozen=True)
class Adam(ElementwiseRule):
    amsgrad: bool
    decoupled: bool

    state_type = AdamState

    @property
    def slot_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else []))

    def scalars(self, hyper: Doubles, step: Array, previous: Array) -> Doubles:
        d, one, t = SCALARS, SCALARS.load(1.0), step_as_double(step)
        lr, b1, b2 = hyper["learning_rate"], hyper["b1"], hyper["b2"]
        c = hyper | {
            "1-b1": d.sub(one, b1),
            "1-b2": d.sub(one, b2),
            "step_size": d.div(lr, d.sub(one, power(d, b1, t))),
            "root_of_correction": d.sqrt(d.sub(one, power(d, b2, t))),
        }
        if self.decoupled and "weight_decay" in c:
            c["shrink"] = d.fma(-lr, c.pop("weight_decay"), one)
        return c

    def formula(
        self, ar: Arithmetic, p: Array, g: Array, slots: Slots, c: Doubles, tail: Tail
    ) -> tuple[Array, Slots]:
        if "shrink" in c:
            p = ar.mul(p, ar.load(c["shrink"]))
        g = with_l2_decay(ar, g, p, c)

        m = _lerp(ar, slots["exp_avg"], g, ar.load(c["1-b1"]), tail)

        # v = b2*v + (1-b2)*g*g: the vector loop fuses the second product, the tail the first.
        v, b2, scaled = slots["exp_avg_sq"], ar.load(c["b2"]), ar.mul(ar.load(c["1-b2"]), g)
        rounded = ar.mul(in_tail(tail, scaled, v), in_tail(tail, g, b2))
        v = ar.fma(in_tail(tail, v, scaled), in_tail(tail, b2, g), rounded)
        new = {"exp_avg": m, "exp_avg_sq": v}

        if self.amsgrad:
            # A NaN in v spreads in the vector loop, and is dropped in the tail.
            peak = slots["max_exp_avg_sq"]
            rises = ar.less(peak, v)
            rises = in_tail(tail, rises, rises | jnp.isnan(v))
            v = new["max_exp_avg_sq"] = jnp.where(rises, v, ar.copy(peak))

        root = ar.div(ar.sqrt(v), ar.load(c["root_of_correction"]))
        denominator = ar.add(root, ar.load(c["eps"]))
        numerator = ar.mul(ar.load(c["step_size"]), m)
        return ar.sub(p, ar.div(numerator, denominator)), new


def _lerp(ar: Arithmetic, start: Array, end: Array, weight: Array, tail: Tail) -> Array:
    """`torch.lerp`, which measures from the nearer end."""
    one = ar.load(1.0)
    near_start = jnp.abs(weight) < 0.5
    # The two differ in the sign of zero, at a weight of 1.
    from_end = in_tail(tail, -ar.sub(one, weight), ar.sub(weight, one))
    slope, base = jnp.where(near_start, weight, from_end), jnp.where(near_start, start, end)
    return ar.fma(slope, ar.sub(end, start), base)


def adam(
    learning_rate: Hyperparameter = 1e-3,
    *,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    fused: bool = True,
    mask: Any = None,
    layout: Any = None,
    match: str = "cpu",
    opmath: DTypeLike | None = None,
    state_dtype: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Transform:
    """`torch.optim.Adam(fused=True)`, bit for bit. Its weight decay is L2::

        g = g + weight_decay * p
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g      # amsgrad: the step uses the largest v so far
        p = p - lr / (1 - b1**t) * m / (sqrt(v) / sqrt(1 - b2**t) + eps)

    The options from `fused` on, and the per-step keywords, are in docs/optimizers.md.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> tx, params = refimpl.adam(0.5, b1=0.5, b2=0.75), jnp.ones(1)
        >>> params, state = tx.step(jnp.ones(1), tx.init(params), params)
        >>> print(params)
        [0.5]

    Reference:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2014.
    """
    settings = Settings(match, opmath, state_dtype, subnormals, fused, mask, layout)
    rule = Adam(bool(maximize), bool(amsgrad), decoupled=False)
    return _transform(rule, settings, b1, b2, learning_rate, eps, weight_decay)


def adamw(
    learning_rate: Hyperparameter = 1e-3,
    *,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    fused: bool = True,
    mask: Any = None,
    layout: Any = None,
    match: str = "cpu",
    opmath: DTypeLike | None = None,
    state_dtype: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Transform:
    """`torch.optim.AdamW(fused=True)`, bit for bit.

    As `adam`, but the decay is decoupled: first, `p = p * (1 - lr * weight_decay)`.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> tx, params = refimpl.adamw(0.5, weight_decay=0.5), jnp.ones(1)
        >>> params, state = tx.step(jnp.zeros(1), tx.init(params), params)
        >>> print(params)
        [0.75]

    Reference:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2017.
    """
    settings = Settings(match, opmath, state_dtype, subnormals, fused, mask, layout)
    rule = Adam(bool(maximize), bool(amsgrad), decoupled=True)
    return _transform(rule, settings, b1, b2, learning_rate, eps, weight_decay)


def _transform(
    rule: Adam,
    settings: Settings,
    b1: Hyperparameter,
    b2: Hyperparameter,
    learning_rate: Hyperparameter,
    eps: Hyperparameter,
    weight_decay: Hyperparameter,
) -> Transform:
    check_range(below=1, b1=b1, b2=b2)
    check_range(learning_rate=learning_rate, eps=eps, weight_decay=weight_decay)
    return from_rule(
        rule,
        settings,
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=weight_decay,
    )
