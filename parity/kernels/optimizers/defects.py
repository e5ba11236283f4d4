"""Defects of PyTorch's fused optimizers."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parity.kernels.defect import Defect, Partial, before_torch_2_14, on_cpu
from parity.kernels.optimizers.groups import leaves_of
from parity.kernels.optimizers.misread_momentum import misread_momentum
from parity.replay import Builder, StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part

_HALF_VECTOR = 16


def _half_params(part: Part) -> Iterator[tuple[int, str]]:
    for index, group, name in leaves_of(part):
        if group.get("fused", True) and group["params"][name]["dtype"] in ("bfloat16", "float16"):
            yield index, name


def _half_before_2_14(kernel: str) -> Callable[[Part], bool]:
    return lambda part: on_cpu(part, kernel) and before_torch_2_14(part) and any(_half_params(part))


def _in_vector_blocks(part: Part, index: int, name: str, blocks: Any, tail: Any) -> np.ndarray:
    blocks, tail = np.asarray(blocks), np.asarray(tail)
    layout = part.options["groups"][index]["params"][name]["layout"] or range(tail.ndim)
    position = np.arange(tail.size).reshape([tail.shape[axis] for axis in layout])
    in_block = position.transpose(np.argsort(layout)) < tail.size - tail.size % _HALF_VECTOR
    return np.where(in_block, blocks, tail)


def _skipping_blocks(build: Builder, part: Part) -> StepFunction:
    right = build(part)

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        new = right(tensors, step)
        for index, name in _half_params(part):
            key = f"{name}/param"
            new[key] = _in_vector_blocks(part, index, name, tensors[key], new[key])
            if (key := f"{name}/momentum_buffer") in step.digests:
                new[key] = misread_momentum(part, index, name, tensors, step, new[key])
        return new

    return take_step


def _rounding_scalars(build: Builder, part: Part) -> StepFunction:
    right = build(dataclasses.replace(part, varying=part.varying.union(part.constants)))

    def rounded(
        scalars: dict[str, float], index: int, taken: float, dtype: Any
    ) -> dict[str, float]:
        lr, lr_decay = f"{index}/lr", f"{index}/lr_decay"
        scalars = scalars | {lr: scalars[lr] / (1 + taken * scalars[lr_decay]), lr_decay: 0.0}
        return {name: float(np.float32(value).astype(dtype)) for name, value in scalars.items()}

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        new, runs = right(tensors, step), {}
        for index, name in _half_params(part):
            kind = index, float(tensors[f"{name}/step"]), tensors[f"{name}/param"].dtype
            if kind not in runs:
                scalars = rounded(step.scalars, *kind)
                runs[kind] = right(tensors, dataclasses.replace(step, scalars=scalars))
            for key in (f"{name}/param", f"{name}/sum"):
                new[key] = _in_vector_blocks(part, index, name, runs[kind][key], new[key])
        return new

    return take_step


def _adopting_fresh_buffers(build: Builder, part: Part) -> StepFunction:
    right = build(part)

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        new = right(tensors, step)
        for key, buffer in step.after.items():
            counter = key.removesuffix("momentum_buffer") + "step"
            if key.endswith("/momentum_buffer") and new[counter] == 0:
                garbage = Partial(
                    buffer, np.ones(buffer.shape, bool), is_recorded=True, is_input=True
                )
                new |= {key: garbage, counter: np.float32(1)}
        return new

    return take_step


DEFECTS = (
    Defect(
        "sgd-skips-half-blocks",
        "torch 2.13's fused CPU SGD leaves every full block of 16 bf16 or fp16 weights "
        "unchanged, and misreads their momentum (pytorch#191763); 2.14.1 is fixed",
        _half_before_2_14("sgd"),
        _skipping_blocks,
        reads_garbage=True,
    ),
    Defect(
        "adagrad-half-scalars",
        "torch 2.13's fused CPU Adagrad rounds lr, eps and weight_decay to bf16 or fp16, in "
        "full blocks of 16 only (in fp16 the default eps becomes 0); 2.14.1 is fixed",
        _half_before_2_14("adagrad"),
        _rounding_scalars,
    ),
    Defect(
        "sgd-uninitialised-momentum",
        "if found_inf skips the first step, torch's fused SGD goes on with an uninitialised "
        "momentum buffer",
        lambda part: part.kernel == "sgd" and part.has_input("found_inf"),
        _adopting_fresh_buffers,
        reads_garbage=True,
    ),
)
