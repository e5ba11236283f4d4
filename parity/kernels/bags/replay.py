"""Replays `embedding_bag`, with its gradients."""

from typing import Any

import jax

import refimpl
from parity.replay import Replay, StepFunction, Tensors
from parity.trace.reader import Part


def _build(part: Part, keywords: dict[str, Any]) -> StepFunction:
    options = part.options["arguments"] | keywords

    # Not under one jit: cases share the stages that refimpl compiles separately.
    def call(inputs: Tensors) -> Tensors:
        def forward(weight: Any, scales: Any) -> Any:
            ids, offsets = inputs["input"], inputs.get("offsets")
            return refimpl.embedding_bag(ids, weight, offsets, per_sample_weights=scales, **options)

        new, primals = {}, (inputs["weight"], inputs.get("per_sample_weights"))
        if "grad_out" in inputs:
            new["output"], backward = jax.vjp(forward, *primals)
            new["weight_grad"], new["per_sample_grad"] = backward(inputs["grad_out"])
        else:
            new["output"] = forward(*primals)
        if options.get("max_norm") is not None:
            limits = options["max_norm"], options.get("norm_type", 2.0)
            new["weight"] = refimpl.embedding_renorm(
                inputs["weight"], inputs["input"], *limits, **keywords
            )
        return new

    return lambda _, step: call(step.inputs)


def _describe(part: Part) -> list[str]:
    words = [name if x is True else f"{name}={x}" for name, x in part.options["arguments"].items()]
    return words + ["per_sample_weights"] * part.has_input("per_sample_weights")


REPLAY = Replay(_build, _describe)
