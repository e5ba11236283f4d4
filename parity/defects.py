"""Known defects of upstream's kernels.

A mismatch is put down to a defect only if the defect's model then gives the recorded bits.
So a defect cannot hide a fault of refimpl's.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parity.builds import release
from parity.replay import StepFunction, Tensors, tables
from parity.trace.format import Step
from parity.trace.reader import Part

Builder = Callable[[Part], StepFunction]

_HALF_VECTOR = 16


@dataclasses.dataclass(frozen=True)
class Defect:
    """Attributes:
    model: Builds the defective step from a builder of the right one.
    unchecked: The end of the names of tensors that the defect fills with garbage.
    """

    name: str
    summary: str
    applies: Callable[[Part], bool]
    model: Callable[[Builder, Part], StepFunction]
    unchecked: tuple[str, ...] = ()


def _half_params(part: Part) -> Iterator[tuple[int, str]]:
    for index, group in enumerate(part.options["groups"]):
        for name, param in group["params"].items():
            if param["dtype"] in ("bfloat16", "float16"):
                yield index, name


def _half_before_2_14(kernel: str) -> Callable[[Part], bool]:
    return lambda part: (
        part.kernel == kernel
        and part.provenance.get("device") == "cpu"
        and release(part.provenance.get("torch")) < (2, 14, 1)
        and any(_half_params(part))
    )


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
                new |= {key: buffer, counter: np.float32(1)}
        return new

    return take_step


def _fbgemm_cpu(applies: Callable[[dict[str, Any]], bool]) -> Callable[[Part], bool]:
    return lambda part: (
        "fbgemm" in part.provenance
        and part.provenance.get("device") == "cpu"
        and applies(part.options)
    )


def _with_optimizer(
    key: str = "optimizer", **changes: Any
) -> Callable[[Builder, Part], StepFunction]:
    def model(build: Builder, part: Part) -> StepFunction:
        options = part.options | {key: part.options.get(key, {}) | changes}
        return build(dataclasses.replace(part, options=options))

    return model


def _loses_decay(options: dict[str, Any]) -> bool:
    return options["optimizer"]["weight_decay_mode"] != "none" and any(
        tables.takes_avx2_kernel(options, table) for table in range(len(options["tables"]))
    )


DEFECTS = (
    Defect(
        "sgd-skips-half-blocks",
        "torch 2.13's fused CPU SGD leaves every full block of 16 bf16 or fp16 weights "
        "unchanged (pytorch#191763); 2.14.1 is fixed",
        _half_before_2_14("sgd"),
        _skipping_blocks,
        unchecked=("/momentum_buffer",),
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
        lambda part: part.kernel == "sgd" and "found_inf" in part.header["columns"]["inputs"],
        _adopting_fresh_buffers,
    ),
    Defect(
        "fbgemm-ignores-decay",
        "FBGEMM's CPU build ignores L2 and decoupled decay on f32, pooled, unshared tables",
        _fbgemm_cpu(_loses_decay),
        _with_optimizer("avx2_optimizer", weight_decay_mode="none"),
    ),
    Defect(
        "fbgemm-ignores-max-norm",
        "FBGEMM's CPU build ignores max_norm",
        _fbgemm_cpu(lambda options: options["optimizer"].get("max_norm", 0) > 0),
        _with_optimizer(max_norm=0.0),
    ),
    Defect(
        "fbgemm-stale-max-counter",
        "FBGEMM's CPU build leaves max_counter at 1, so the tail-id learning rates are wrong",
        _fbgemm_cpu(
            lambda options: options["optimizer"].get("learning_rate_mode", "equal") != "equal"
        ),
        _with_optimizer(max_counter_update_freq=-1),
    ),
)
