"""The record of one of PyTorch's optimizers, from which all the family's code follows."""

import dataclasses
from collections.abc import Callable
from typing import Any

from parity.kernels.optimizers.cases import DenseCase

# A step's inputs in a trace, beside the gradients.
LOSS_SCALING = ("grad_scale", "found_inf")
ROOT_ERROR = "root_error"

_OPTAX_NAMES = {"lr": "learning_rate", "beta1": "b1", "beta2": "b2"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    """Names are PyTorch's, but that `betas` are `beta1` and `beta2`.

    Attributes:
        name: Its class in `torch.optim`. In lower case it is the kernel, and refimpl's factory.
        scalars, flags: What its step reads from a group. Schedulers leave other keys there.
        slots: Its state beside `step`, each with the option that it needs, if any.
        sample: The case that uses the most options, and so stands for it in `parity hlo`.
        renamed: refimpl's names for its options, where they differ.
        initial_value: The constructor's argument that fills the state, if it is not 0.
        radicand: From the state after a step and the group, what the step took the root of.
        counts_steps: Whether it has `step`. Otherwise, missing state marks the first step.
        varies_by_release: Whether the older builds have another kernel.
        formulas: Whose written forms `identify` tries, with Optax's, beside refimpl's kernels.
        benchmark: The options with which `parity bench` times it, if it does.
        optax: The further ones that make Optax's optimizer of that name do the same work.
    """

    name: str
    scalars: tuple[str, ...]
    flags: tuple[str, ...]
    slots: dict[str, str | None]
    cases: tuple[DenseCase, ...]
    sample: str
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    initial_value: str | None = None
    radicand: Callable[[dict[str, Any], dict[str, Any]], Any] | None = None
    counts_steps: bool = True
    has_fused: bool = True
    varies_by_release: bool = True
    formulas: str | None = None
    benchmark: dict[str, Any] | None = None
    optax: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def can_decouple(self) -> bool:
        """Whether each group says if it is Adam's or AdamW's."""
        return "decoupled_weight_decay" in self.flags

    def argument(self, name: str) -> str:
        """refimpl's name for an option."""
        return (_OPTAX_NAMES | self.renamed).get(name, name)

    def accepted(self, options: dict[str, Any]) -> dict[str, Any]:
        """Without `fused`, if it has no such option."""
        return {name: x for name, x in options.items() if self.has_fused or name != "fused"}

    def slots_for(self, options: dict[str, Any]) -> list[str]:
        """The state that it keeps with these options."""
        return [slot for slot, option in self.slots.items() if not option or options.get(option)]


def with_betas_apart(options: dict[str, Any]) -> dict[str, Any]:
    """A group's options, under the names of the record."""
    betas = {f"beta{i}": x for i, x in enumerate(options.get("betas", ()), 1)}
    return {name: x for name, x in options.items() if name != "betas"} | betas
