"""FBGEMM's row-wise Adagrad without counters."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from refimpl.arith import Arithmetic
from refimpl.arith.libm import power
from refimpl.optim import rows
from refimpl.optim.rule import Doubles, Slots


@dataclasses.dataclass(frozen=True)
class RowwiseAdagrad(rows.RowRule):
    decay_mode: str

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        names = ["momentum1", *(["prev_iter"] if self.decay_mode == "decouple_global" else [])]
        return dict.fromkeys(names, shape[:1])

    def update_rows(
        self, ar: Arithmetic, weights: Array, g: Array, slots: Slots, c: Doubles
    ) -> tuple[Array, Slots]:
        w, one = ar.load(weights), ar.load(1.0)
        lr, decay = ar.load(c["learning_rate"]), ar.load(c["weight_decay"])

        if self.decay_mode == "l2":
            squares = rows.sum_of_squares(ar, ar.fma(decay, w, g), weights.dtype == jnp.float16)
        elif self.decay_mode == "none" and weights.dtype == jnp.float32:
            squares = rows.sum_of_squares_in_lanes(ar, g)
        else:
            squares = rows.sum_of_squares(ar, g)
        momentum1, denominator = rows.accumulate(ar, slots["momentum1"], squares, g.shape[1], c)
        step_size = ar.div(lr, denominator)
        new = {"momentum1": momentum1}

        shrink = one
        if self.decay_mode != "none":
            shrink = ar.fma(-(step_size if self.decay_mode == "l2" else lr), decay, one)
        if self.decay_mode == "decouple_global":
            w, new["prev_iter"] = _catch_up(ar, w, shrink, slots["prev_iter"], c)

        weights = ar.store(rows.descend(ar, w, g, shrink, step_size), weights.dtype)
        if "max_norm" in c:
            weights = _limit_norm(ar, weights, ar.load(c["max_norm"]))
        return weights, new


def _catch_up(
    ar: Arithmetic, w: Array, shrink: Array, prev_iter: Array, c: Doubles
) -> tuple[Array, Array]:
    """Global decay: apply the decay of the steps that a row missed."""
    started = c["iter"] >= c["start_iter"]
    iteration = c["iter"].astype(jnp.float32)
    missed = jnp.maximum(iteration - prev_iter - 1, 0)
    factor = ar.fmax(ar.load(c["lower_bound"]), power(ar, shrink, ar.load(missed)))
    w = jnp.where(started & (prev_iter != 0), ar.mul(w, factor), w)
    return w, jnp.where(started, iteration, prev_iter)


def _limit_norm(ar: Arithmetic, weights: Array, max_norm: Array) -> Array:
    w = ar.load(weights)
    norm = ar.sqrt(rows.sum_of_squares(ar, w))
    too_long = ar.less(ar.load(0.0), max_norm) & ar.less(max_norm, norm)
    return ar.store(jnp.where(too_long, ar.mul(w, ar.div(max_norm, norm)), w), weights.dtype)
