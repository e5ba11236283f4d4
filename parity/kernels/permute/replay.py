"""Replays the permute, with its gradient."""

from typing import Any

import jax
import numpy as np

import refimpl
from parity.replay import Replay, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    options = part.options["arguments"]

    @jax.jit
    def call(pooled: list[Any], grads: list[Any]) -> Tensors:
        outputs, backward = jax.vjp(
            lambda x: refimpl.permute_multi_embedding(x, **options, **keywords), pooled
        )
        new = {f"{i}/output": x for i, x in enumerate(outputs)}
        return new | {f"{i}/pooled_grad": x for i, x in enumerate(backward(grads)[0])}

    def take_step(_: Tensors, step: Step[np.ndarray]) -> Tensors:
        pooled = [step.inputs[f"{i}/pooled"] for i in range(len(options["keys"]))]
        return call(pooled, [step.inputs[f"{i}/grad_out"] for i in range(len(options["groups"]))])

    return take_step


REPLAY = Replay(_build)
