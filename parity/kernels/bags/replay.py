"""Replays `embedding_bag`, with its gradients."""

from typing import Any

import jax
import numpy as np

import refimpl
from parity.replay import Replay, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def with_gradients(options: dict[str, Any], inputs: Tensors) -> Tensors:
    """The output and, if `inputs` has `grad_out`, the gradients."""

    def forward(weight: Any, scales: Any) -> Any:
        ids, offsets = inputs["input"], inputs.get("offsets")
        return refimpl.embedding_bag(ids, weight, offsets, per_sample_weights=scales, **options)

    primals = inputs["weight"], inputs.get("per_sample_weights")
    if "grad_out" not in inputs:
        return {"output": forward(*primals)}
    output, backward = jax.vjp(forward, *primals)
    weight_grad, scales_grad = backward(inputs["grad_out"])
    return {"output": output, "weight_grad": weight_grad, "per_sample_grad": scales_grad}


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    options = part.options["arguments"] | keywords

    # Not under one jit: cases share the stages that refimpl compiles separately.
    def take_step(_: Tensors, step: Step[np.ndarray]) -> Tensors:
        new = with_gradients(options, step.inputs)
        if options.get("max_norm") is not None:
            given = step.inputs["weight"], step.inputs["input"], options["max_norm"]
            new["weight"] = refimpl.embedding_renorm(
                *given, options.get("norm_type", 2.0), **keywords
            )
        return new

    return take_step


def _describe(part: Part) -> list[str]:
    words = [name if x is True else f"{name}={x}" for name, x in part.options["arguments"].items()]
    return words + ["per_sample_weights"] * part.has_input("per_sample_weights")


REPLAY = Replay(_build, _describe)
