"""How `torch.optim` saves each optimizer. An optimizer's file registers its own record."""

import dataclasses
from collections.abc import Callable
from typing import Any

from refimpl.optim._engine.transform import Transform


@dataclasses.dataclass(frozen=True)
class TorchOptimizer:
    """A class of `torch.optim`, beside its counterpart here.

    Attributes:
        mark: A key that no other optimizer's parameter groups have.
        numbers, flags: The keys that its step reads, beside the common ones.
        arguments: The factory's arguments for a key, where they have other names.
        decoupled: The factory for a group with `decoupled_weight_decay`.
    """

    name: str
    factory: Callable[..., Transform]
    state_type: Any
    _: dataclasses.KW_ONLY
    mark: str
    numbers: tuple[str, ...]
    flags: tuple[str, ...] = ()
    arguments: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    decoupled: Callable[..., Transform] | None = None
    counts_steps: bool = True

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors that it may keep for a parameter, beside `step`."""
        return tuple(name for name in self.state_type._fields if name not in ("count", "step"))

    def arguments_of(self, key: str) -> tuple[str, ...]:
        """The factory's arguments for a key of a group."""
        return ({"lr": ("learning_rate",)} | self.arguments).get(key, (key,))


TORCH_OPTIMIZERS: dict[str, TorchOptimizer] = {}


def register(optimizer: TorchOptimizer) -> None:
    """Make its checkpoints readable and writable."""
    TORCH_OPTIMIZERS[optimizer.name] = optimizer
