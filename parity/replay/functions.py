"""Replays stateless functions with their gradients: `embedding_bag` and the permute."""

from typing import Any

import jax
import numpy as np

import refimpl
from parity.replay.base import Family, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def _build_bag(part: Part, keywords: dict[str, Any]) -> StepFunction:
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


def _describe_bag(part: Part) -> list[str]:
    words = [name if x is True else f"{name}={x}" for name, x in part.options["arguments"].items()]
    return words + ["per_sample_weights"] * part.has_input("per_sample_weights")


def _build_permute(part: Part, keywords: dict[str, Any]) -> StepFunction:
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


FAMILIES = {
    "embedding_bag": Family(_build_bag, lambda part: [part.options["dtype"]], _describe_bag),
    "permute": Family(_build_permute, lambda part: [part.options["dtype"]], lambda _: []),
}
