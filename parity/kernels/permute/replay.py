"""Replays the permute, with its gradient."""

import functools
from typing import Any

import jax
import numpy as np

import refimpl
from parity.replay import Replay, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def with_gradients(options: dict[str, Any], pooled: list[Any], grads: list[Any]) -> Tensors:
    """The outputs, and the gradients of `pooled`."""
    outputs, backward = jax.vjp(lambda x: refimpl.permute_multi_embedding(x, **options), pooled)
    new = {f"{i}/output": x for i, x in enumerate(outputs)}
    return new | {f"{i}/pooled_grad": x for i, x in enumerate(backward(grads)[0])}


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    options = part.options["arguments"]
    call = jax.jit(functools.partial(with_gradients, options | keywords))

    def take_step(_: Tensors, step: Step[np.ndarray]) -> Tensors:
        pooled = [step.inputs[f"{i}/pooled"] for i in range(len(options["keys"]))]
        return call(pooled, [step.inputs[f"{i}/grad_out"] for i in range(len(options["groups"]))])

    return take_step


REPLAY = Replay(_build)
