"""Defects of PyTorch's `embedding_bag`."""

import dataclasses
from typing import Any

import numpy as np

from parity.kernels.defect import Defect, before_torch_2_14, on_cpu, with_changed
from parity.replay import Builder, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def _has(part: Part, argument: str) -> bool:
    return part.kernel == "embedding_bag" and bool(part.options["arguments"].get(argument))


def _as_plain_sum(build: Builder, part: Part) -> StepFunction:
    return build(with_changed("arguments", {"mode": "sum", "scale_grad_by_freq": False}, part))


def _with_inputs(step: Step[np.ndarray], **changes: Any) -> Step[np.ndarray]:
    return dataclasses.replace(step, inputs=step.inputs | changes)


def _running_to_the_end(build: Builder, part: Part) -> StepFunction:
    right, total = build(part), _as_plain_sum(build, part)

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        offsets = step.inputs["offsets"].copy()
        offsets[-1] = len(step.inputs["input"])
        if part.options["arguments"].get("mode") == "max" or not on_cpu(part, part.kernel):
            return right(tensors, _with_inputs(step, offsets=offsets))
        sums = np.asarray(total(tensors, step)["output"])
        return right(tensors, step) | {
            "output": sums / np.maximum(np.diff(offsets), 1).astype(sums.dtype)[:, None]
        }

    return take_step


def _counting_another_id(build: Builder, part: Part) -> StepFunction:
    right, total, arguments = build(part), _as_plain_sum(build, part), part.options["arguments"]

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        ids, weight = step.inputs["input"], step.inputs["weight"]
        rank = np.unique(ids, return_inverse=True)[1].ravel()
        scales = step.inputs.get("per_sample_weights", np.ones(ids.shape)).astype(float).ravel()
        scales = scales / np.bincount(ids.ravel())[np.sort(ids.ravel())[rank]]
        if arguments.get("mode", "mean") == "mean":
            starts = step.inputs.get("offsets", np.arange(len(ids)) * ids.shape[-1])
            bag = np.searchsorted(starts, np.arange(ids.size), side="right") - 1
            padding = arguments.get("padding_idx")
            counted = np.ones(ids.size) if padding is None else ids.ravel() != padding % len(weight)
            scales = scales / np.maximum(np.bincount(bag, counted), 1)[bag]
        scales = scales.astype(np.promote_types(weight.dtype, np.float32)).astype(weight.dtype)
        wrong = total(tensors, _with_inputs(step, per_sample_weights=scales.reshape(ids.shape)))
        return right(tensors, step) | {"weight_grad": wrong.get("weight_grad")}

    return take_step


DEFECTS = (
    Defect(
        "bag-ignores-last-offset",
        "with a last offset short of the end, embedding_bag's mean counts the remaining ids, "
        "and its max reads them; on a GPU, every mode reads them",
        lambda part: (
            _has(part, "include_last_offset")
            and part.has_input("offsets")
            and not (part.options["arguments"].get("mode") == "sum" and on_cpu(part, part.kernel))
        ),
        _running_to_the_end,
    ),
    Defect(
        "bag-wrong-frequency",
        "torch 2.13's scale_grad_by_freq divides by the frequency of another id; 2.14.1 is fixed",
        lambda part: (
            _has(part, "scale_grad_by_freq")
            and on_cpu(part, part.kernel)
            and before_torch_2_14(part)
        ),
        _counting_another_id,
    ),
)
