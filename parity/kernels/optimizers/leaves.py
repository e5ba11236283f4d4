"""A dense optimizer's trace, a parameter at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parity.identify.trial import Recording
from parity.kernels.optimizers import OPTIMIZERS, optimizer_named
from parity.kernels.optimizers.groups import leaves_of, under
from parity.replay import StepFunction, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part

SLOTS = tuple(dict.fromkeys(slot for record in OPTIMIZERS.values() for slot in record.slots))

_TELLING_SIZE = 64


class Leaf(NamedTuple):
    """What an update reads.

    Attributes:
        stored: `param` and the state, under PyTorch's names.
        grad: Unscaled, and negated for `maximize`.
        hyper: Under PyTorch's names.
        taken: The steps before this one.
    """

    stored: Tensors
    grad: np.ndarray
    hyper: dict[str, float]
    taken: int
    group: int


def leaf_of(part: Part, index: int, name: str, tensors: Tensors, step: Step[np.ndarray]) -> Leaf:
    """With the state that an optimizer creates at its first step. A missing gradient is zero."""
    group, param = part.options["groups"][index], tensors[f"{name}/param"]
    hyper = under(index, step.scalars)
    fresh = optimizer_named(part.kernel).slots_for(group | hyper)
    stored = {
        slot: tensors[key] for slot in ("param", *SLOTS) if (key := f"{name}/{slot}") in tensors
    }
    taken = int(np.ravel(tensors.get(f"{name}/step", "momentum_buffer" in stored))[0])
    for slot in set(fresh) - stored.keys():
        stored[slot] = np.full_like(param, hyper.get("initial_accumulator_value", 0))
    grad = step.inputs.get(f"{name}/grad", np.zeros((), param.dtype))
    if "grad_scale" in step.inputs:
        grad = (grad / step.inputs["grad_scale"].reshape(())).astype(grad.dtype)
    return Leaf(stored, -grad if group["maximize"] else grad, hyper, taken, index)


def treewise(part: Part, update: Callable[[dict[str, Leaf]], dict[str, Tensors]]) -> StepFunction:
    """`update` gets the parameters that take the step, and gives the new `stored` of each."""

    def take_step(tensors: Tensors, step: Step[np.ndarray]) -> Tensors:
        leaves = {name: leaf_of(part, i, name, tensors, step) for i, _, name in leaves_of(part)}
        moving = {name: leaf for name, leaf in leaves.items() if moves(name, step)}
        new, updated = dict(tensors), update(moving) if moving else {}
        for name, leaf in leaves.items():
            stored = updated.get(name, leaf.stored) | {
                "step": np.float32(leaf.taken + (name in moving))
            }
            new |= {f"{name}/{slot}": x for slot, x in stored.items()}
        return new

    return take_step


def leafwise(part: Part, update: Callable[[Leaf], Tensors]) -> StepFunction:
    """The same, a parameter at a time."""
    return treewise(part, lambda leaves: {name: update(leaf) for name, leaf in leaves.items()})


def moves(name: str, step: Step[np.ndarray]) -> bool:
    """Whether this parameter takes the step."""
    return f"{name}/grad" in step.inputs and not np.any(step.inputs.get("found_inf", False))


def telling_leaf(recording: Recording) -> str:
    """The smallest parameter that has enough gradients at the first step to refute a variant."""
    part, step = next(iter(recording))
    counts = {
        name: np.count_nonzero(step.inputs.get(f"{name}/grad", 0)) for _, _, name in leaves_of(part)
    }
    enough = [name for name, count in counts.items() if count >= _TELLING_SIZE]
    if not enough:
        return max(counts, key=counts.__getitem__)
    return min(enough, key=lambda name: step.before[f"{name}/param"].size)


def only(name: str, part: Part, step: Step[np.ndarray]) -> tuple[Part, Step[np.ndarray]]:
    """As if there were no other parameter. Since they do not interact, one can refute a variant."""

    def is_kept(key: str) -> bool:
        return key.rpartition("/")[0] == name or "/" not in key

    def kept(tensors: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in tensors.items() if is_kept(key)}

    groups = [
        group | {"params": {key: x for key, x in group["params"].items() if key == name}}
        for group in part.options["groups"]
    ]
    part = dataclasses.replace(
        part,
        options=part.options | {"groups": groups},
        occasional=frozenset(filter(is_kept, part.occasional)),
    )
    fields: tuple[Tensors, ...] = step.inputs, step.before, step.digests, step.after
    return part, Step(step.number, step.scalars, *map(kept, fields))
