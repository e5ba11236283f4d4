"""Replays `clip_grad_norm_`."""

from typing import Any

import numpy as np

import refimpl
from parity.kernels.clipping import gradients_of
from parity.replay import Replay, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def transform(arguments: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """refimpl's, with the limits of a case or a trace."""
    norm_type = float(arguments["norm_type"])
    return refimpl.clip_grad_norm(arguments["max_norm"], norm_type=norm_type, **keywords)


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    tx = transform(part.options["arguments"], keywords)

    def take_step(_: Tensors, step: Step[np.ndarray]) -> Tensors:
        pattern = step.inputs["pattern"]
        grads = gradients_of(pattern, part.options["arguments"])
        clipped, state = tx.update(grads, tx.init(grads))
        return {
            "total_norm": np.asarray(state.total_norm).astype(pattern.dtype),
            "clipped": np.concatenate([np.ravel(grad) for grad in clipped]),
        }

    return take_step


def _describe(part: Part) -> list[str]:
    return [f"{name}={part.options['arguments'][name]}" for name in ("max_norm", "norm_type")]


REPLAY = Replay(_build, _describe)
