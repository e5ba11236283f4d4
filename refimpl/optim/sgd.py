"""`torch.optim.SGD`."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from refimpl.arith import SCALARS, Arithmetic
from refimpl.match import Match
from refimpl.optim import gpu_loops
from refimpl.optim.elementwise import (
    ElementwiseRule,
    Mask,
    Mixed,
    Site,
    chosen,
    either,
    with_l2_decay,
)
from refimpl.optim.hyper import Hyperparameter, check_range, is_zero, known_value
from refimpl.optim.rule import Doubles, Slots, is_set
from refimpl.optim.settings import Settings
from refimpl.optim.tensor_ops import TensorOps
from refimpl.optim.transform import Transform
from refimpl.optim.unfused import Unfused, decayed, from_either_rule

# An object of its own, so that `is` tells the default from an argument of the same value.
_DEFAULT_RATE = float("1e-3")


class SGDState(NamedTuple):
    """`count` numbers the calls, for schedules. The other fields are trees like the parameters.

    With momentum, `step` counts the steps that the buffer has taken: 0 stands for PyTorch's
    missing buffer.
    """

    count: Array  # type: ignore[assignment]
    step: optax.Params
    momentum_buffer: optax.Params | None


@dataclasses.dataclass(frozen=True)
class SGD(ElementwiseRule):
    has_buffer: bool
    nesterov: bool

    state_type = SGDState
    absent_if_zero = frozenset({"weight_decay", "momentum"})

    @property
    def slot_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_buffer else ()

    def counts(self, hyper: Doubles) -> Array | bool:
        return hyper.get("momentum", 0) != 0 if self.has_buffer else True

    def prefers_passes(self, c: Doubles) -> bool:
        return self.nesterov or ("momentum" in c and is_set(c, "momentum") is not True)

    def scalars(self, hyper: Doubles, step: Array, previous: Array) -> Doubles:
        if "momentum" in hyper and not self.has_buffer:
            raise ValueError(
                "a per-step momentum needs a buffer: build sgd with a non-zero momentum"
            )
        undamped = SCALARS.sub(SCALARS.load(1.0), hyper["dampening"])
        return hyper | {"1-dampening": undamped, "step": SCALARS.load(step)}

    def formula(
        self, ar: Arithmetic, p: Array, g: Array, slots: Slots, c: Doubles, site: Site
    ) -> tuple[Array, Slots]:
        mixed = Mixed.of(ar, in_double=self.match == Match.CUDA_2_10)
        w, widen, assign = mixed.wide, mixed.widen, mixed.assign
        g = widen(ar.copy(with_l2_decay(mixed, g, p, c)))
        slots = {name: ar.copy(slot) for name, slot in slots.items()}
        if "momentum" in c:
            old, momentum = widen(slots["momentum_buffer"]), w.load(c["momentum"])
            undamped = w.load(c["1-dampening"])
            if self.match.on_gpu:
                undamped = w.sub(w.load(1.0), w.load(c["dampening"]))
            # momentum*old + undamped*g: most elements fuse the second product.
            first = self._fuses_first(site, c)
            rounded = w.mul(either(first, g, old), either(first, undamped, momentum))
            usual = either(first, old, g), either(first, momentum, undamped), rounded
            # The first step copies g, and one without momentum keeps the buffer.
            in_use = is_set(c, "momentum")
            copied = jnp.where(in_use, g, old), w.load(1.0), w.load(-0.0)
            buffer = w.fma(*chosen(in_use & (c["step"] != 1), usual, copied))

            slots = {"momentum_buffer": assign(buffer)}
            direction = w.fma(buffer, momentum, g) if self.nesterov else buffer
            g = jnp.where(in_use, widen(assign(direction)), g)

        rate = -w.load(c["learning_rate"])
        new = w.fma(g, rate, widen(p))
        if (unfused := self._rounds_the_step(site, c)) is not None:
            new = jnp.where(unfused, w.add(p, w.mul(g, rate)), new)
        return assign(new), slots

    def _fuses_first(self, site: Site, c: Doubles) -> Mask:
        if self.match != Match.CUDA:
            return site.scalar_tail()
        is_plain = gpu_loops.is_vectorised(site.shape) and not site.is_scaled
        if not (is_plain and self.maximize and site.dtype != jnp.float64):
            return None
        return jnp.asarray(c.get("weight_decay", 0) == 0)

    def _rounds_the_step(self, site: Site, c: Doubles) -> Mask:
        is_scaled_vector = gpu_loops.is_vectorised(site.shape) and site.is_scaled
        if not (self.match == Match.CUDA and is_scaled_vector and site.dtype.itemsize > 2):
            return None
        applies = site.dtype == jnp.float32 or c.get("momentum", 0) == 0
        return applies & (site.place_in_turn() < 3)


@dataclasses.dataclass(frozen=True)
class UnfusedSGD(Unfused, SGD):
    def operations(
        self, ops: TensorOps, p: Array, g: Array, slots: Slots, c: Doubles
    ) -> tuple[Array, Slots]:
        g = decayed(ops, g, p, c)
        if "momentum" in c:
            old = slots["momentum_buffer"]
            buffer = ops.scale(old, c["momentum"])
            buffer = ops.add(buffer, g, c["1-dampening"])
            buffer = jnp.where(c["step"] == 1, g, buffer)
            direction = ops.add(g, buffer, c["momentum"]) if self.nesterov else buffer

            in_use = is_set(c, "momentum")
            slots = {"momentum_buffer": jnp.where(in_use, buffer, old)}
            g = jnp.where(in_use, direction, g)
        p = ops.add(p, g, -c["learning_rate"])
        return p, {name: ops.ar.copy(slot) for name, slot in slots.items()}


def sgd(
    learning_rate: Hyperparameter = _DEFAULT_RATE,
    *,
    momentum: Hyperparameter = 0.0,
    dampening: Hyperparameter = 0.0,
    weight_decay: Hyperparameter = 0.0,
    nesterov: bool = False,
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
    """`torch.optim.SGD(fused=True)`, bit for bit::

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g      # at a leaf's first step, b = g
        p = p - lr * (g + momentum * b if nesterov else b)

    `fused=False` gives PyTorch's default implementation instead. The options from `fused` on,
    and the per-step keywords, are in docs/optimizers.md. As the optimizer of a
    `TableBatchedEmbedding` it is FBGEMM's SGD, whose default `learning_rate` is 0.01.

    Example:
        >>> import jax.numpy as jnp, refimpl
        >>> tx, params = refimpl.sgd(0.25, momentum=0.5, nesterov=True), jnp.ones(1)
        >>> params, state = tx.step(jnp.ones(1), tx.init(params), params)
        >>> print(params)
        [0.625]

    Reference:
        Sutskever et al., "On the importance of initialization and momentum in deep
        learning", 2013.
    """
    check_range(learning_rate=learning_rate, momentum=momentum, weight_decay=weight_decay)
    check_range(low=-math.inf, dampening=dampening)
    if nesterov and (known_value("momentum", momentum) == 0 or known_value("dampening", dampening)):
        raise ValueError("nesterov needs a positive momentum and no dampening")
    transform = from_either_rule(
        SGD,
        UnfusedSGD,
        (maximize, not is_zero(momentum), nesterov),
        Settings(match, opmath, state_dtype, subnormals, fused, mask, layout, foreach, threads),
        learning_rate=learning_rate,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
    )
    if learning_rate is _DEFAULT_RATE:
        transform._table_defaults = {"learning_rate": 0.01}
    return transform
