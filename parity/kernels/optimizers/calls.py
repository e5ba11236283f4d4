"""Calls a user's optimizer kernel, a parameter at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.kernels.optimizers import optimizer_named
from parity.testing.calls import Kernel, Tensors, named_outputs
from parity.trace.format import Step
from parity.trace.reader import Part


def call(kernel: Kernel, part: Part, step: Step[np.ndarray], state: Tensors) -> Tensors:
    new = dict(state)
    for name, layout, options in _parameters(part, step):
        if f"{name}/grad" not in step.inputs:
            continue
        tensors = _first_state(part.kernel, name, state, step) | _under(name, state)
        count = int(tensors.pop("step", 0))
        if not step.inputs.get("found_inf", np.False_).any():
            count += 1
            given = tensors | {"grad": step.inputs[f"{name}/grad"]}
            given = {key: x.transpose(layout) for key, x in given.items()}
            scale = step.inputs.get("grad_scale")
            keywords = dict.fromkeys(optimizer_named(part.kernel).slots) | given | options
            result = named_outputs(kernel(**keywords, step=count, grad_scale=scale), "param")
            tensors |= {
                key: x.transpose(np.argsort(layout)) if x.ndim == len(layout) > 1 else x
                for key, x in result.items()
            }
        new |= {f"{name}/{key}": x for key, x in tensors.items()}
        new[f"{name}/step"] = np.array(count, np.float32)
    return new


def _parameters(part: Part, step: Step[np.ndarray]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each parameter's name, the order of its axes in memory, and its group's options."""
    for index, group in enumerate(part.options["groups"]):
        flags = {key: x for key, x in group.items() if key != "params"}
        for name, param in group["params"].items():
            axes = range(step.inputs.get(f"{name}/grad", np.False_).ndim)
            yield name, param["layout"] or axes, flags | _under(str(index), step.scalars)


def _first_state(kernel: str, name: str, state: Tensors, step: Step[np.ndarray]) -> Tensors:
    """Averages start as zeros, which may have a dtype of their own."""
    record = optimizer_named(kernel)
    slots = record.slots if record.counts_steps else {}
    keys = {slot: f"{name}/{slot}" for slot in slots if f"{name}/{slot}" in step.digests}
    param = state[f"{name}/param"]
    return {slot: np.zeros_like(step.after.get(key, param)) for slot, key in keys.items()}


def _under(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    parts = {name: name.rpartition("/") for name in named}
    return {tail: named[name] for name, (head, _, tail) in parts.items() if head == prefix}
