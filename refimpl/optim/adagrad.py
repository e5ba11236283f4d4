"""`torch.optim.Adagrad`."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from refimpl.arith import SCALARS, Arithmetic, casts
from refimpl.arith.fences import firm_fence
from refimpl.optim.elementwise import ElementwiseRule, Mixed, Site, step_as_double, with_l2_decay
from refimpl.optim.hyper import Hyperparameter, check_range
from refimpl.optim.rule import Doubles, Slots
from refimpl.optim.settings import Settings
from refimpl.optim.tensor_ops import TensorOps
from refimpl.optim.transform import Transform
from refimpl.optim.unfused import TENSOR_RATE, Unfused, decayed, from_either_rule, rate_arithmetic

# An object of its own, so that `is` tells the default from an argument of the same value.
_DEFAULT_EPS = float("1e-10")


class AdagradState(NamedTuple):
    """`count` numbers the calls, for schedules. The other fields are trees like the parameters."""

    count: Array  # type: ignore[assignment]
    step: optax.Params
    sum: optax.Params


@dataclasses.dataclass(frozen=True)
class Adagrad(ElementwiseRule):
    state_type = AdagradState
    slot_names = ("sum",)
    fixed = frozenset({"initial_accumulator_value"})

    def init(self, param: Array, dtype: np.dtype | None, hyper: Doubles) -> Slots:
        dtype, value = dtype or param.dtype, hyper["initial_accumulator_value"]
        if dtype.itemsize < 4:  # torch.full goes through f32.
            value = casts.round_to(value, jnp.float32, keep_subnormals=True)
        return {
            "sum": jnp.full_like(param, casts.narrow(value, dtype, keep_subnormals=True), dtype)
        }

    def scalars(self, hyper: Doubles, step: Array, previous: Array) -> Doubles:
        d, one = SCALARS, SCALARS.load(1.0)
        slowdown = d.fma(d.sub(step_as_double(step), one), hyper["lr_decay"], one)
        return hyper | {"step_size": d.div(hyper["learning_rate"], slowdown)}

    def formula(
        self, ar: Arithmetic, p: Array, g: Array, slots: Slots, c: Doubles, site: Site
    ) -> tuple[Array, Slots]:
        mixed = Mixed.of(ar, in_double=self.match.on_gpu)
        w, widen = mixed.wide, mixed.widen
        is_irregular = self.match.is_cuda and site.dtype == jnp.float64
        g = with_l2_decay(
            mixed, g, p, c, site.unfused_decay(self.maximize) if is_irregular else None
        )
        total = ar.fma(g, g, slots["sum"])
        denominator = w.add(widen(ar.sqrt(total)), w.load(c["eps"]))
        numerator = w.mul(w.load(c["step_size"]), widen(g))
        return mixed.assign(w.sub(widen(p), w.div(numerator, denominator))), {"sum": total}


@dataclasses.dataclass(frozen=True)
class UnfusedAdagrad(Unfused, Adagrad):
    def scalars(self, hyper: Doubles, step: Array, previous: Array) -> Doubles:
        d, one, r = SCALARS, SCALARS.load(1.0), rate_arithmetic(hyper)
        growth = d.mul(d.sub(step_as_double(step), one), hyper["lr_decay"])
        slowdown = d.add(one, firm_fence(growth, step))
        step_size = r.div(r.load(hyper["learning_rate"]), r.load(slowdown))
        return hyper | {"step_size": r.double(step_size)}

    def operations(
        self, ops: TensorOps, p: Array, g: Array, slots: Slots, c: Doubles
    ) -> tuple[Array, Slots]:
        g = decayed(ops, g, p, c)
        total = ops.add_square(slots["sum"], g)
        denominator = ops.shift(ops.sqrt(total), c["eps"])
        if not self.foreach:
            return ops.addcdiv(p, g, denominator, -c["step_size"]), {"sum": total}
        # Upstream scales in place once the gradient is a copy of its own.
        in_place = self.maximize | (c.get("weight_decay", 0) != 0)
        numerator = ops.scale(g, -c["step_size"], narrows=in_place & (TENSOR_RATE not in c))
        return ops.addcdiv(p, numerator, denominator), {"sum": total}


def adagrad(
    learning_rate: Hyperparameter = 1e-2,
    *,
    lr_decay: Hyperparameter = 0.0,
    weight_decay: Hyperparameter = 0.0,
    initial_accumulator_value: Hyperparameter = 0.0,
    eps: Hyperparameter = _DEFAULT_EPS,
    maximize: bool = False,
    fused: bool = True,
    foreach: bool | None = None,
    threads: int | None = None,
    mask: Any = None,
    layout: Any = None,
    match: str = "cpu",
    opmath: DTypeLike | None = None,
    state_dtype: DTypeLike | None = None,
    subnormals: str = "flush",
) -> Transform:
    """`torch.optim.Adagrad(fused=True)`, bit for bit::

        g = g + weight_decay * p
        sum = sum + g * g
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    `fused=False` gives PyTorch's default implementation instead. The options from `fused` on,
    and the per-step keywords, are in docs/optimizers.md. As the optimizer of a
    `TableBatchedEmbedding` it is FBGEMM's Adagrad, whose default `eps` is 1e-8.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> tx, params = refimpl.adagrad(0.25), jnp.ones(1)
        >>> params, state = tx.step(jnp.full(1, 3.0), tx.init(params), params)
        >>> print(params, state.sum)
        [0.75] [9.]

    Reference:
        Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization", 2011.
    """
    hyperparameters: dict[str, Any] = {
        "learning_rate": learning_rate,
        "lr_decay": lr_decay,
        "weight_decay": weight_decay,
        "initial_accumulator_value": initial_accumulator_value,
        "eps": eps,
    }
    check_range(**hyperparameters)
    settings = Settings(
        match, opmath, state_dtype, subnormals, fused, mask, layout, foreach, threads
    )
    transform = from_either_rule(Adagrad, UnfusedAdagrad, (maximize,), settings, **hyperparameters)
    if eps is _DEFAULT_EPS:
        transform._table_defaults = {"eps": 1e-8}
    return transform
