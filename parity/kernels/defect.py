"""What is known of a defect."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from parity.builds import release
from parity.replay import Builder, StepFunction
from parity.trace.reader import Part


@dataclasses.dataclass(frozen=True)
class Defect:
    """A way in which upstream departs from what it documents.

    Attributes:
        applies: Whether a trace could show it.
        model: Builds the defective step from a builder of the right one.
        reads_garbage: Whether some of the model's outputs can be `Partial`.
    """

    name: str
    summary: str
    applies: Callable[[Part], bool]
    model: Callable[[Builder, Part], StepFunction]
    reads_garbage: bool = False


@dataclasses.dataclass(frozen=True)
class Partial:
    """An output of a model, of which some elements come from uninitialised memory or a race.

    Attributes:
        unknown: Marks those elements.
        is_recorded: Whether the trace holds this output in full, and `values` has taken those
            elements from it. Otherwise they are a guess, and so is all that follows from them.
        is_input: Whether the kernel has not written it at all, and will start from it.
    """

    values: np.ndarray
    unknown: np.ndarray
    is_recorded: bool
    is_input: bool = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def on_cpu(part: Part, *kernels: str) -> bool:
    """Whether one of these kernels ran on a CPU."""
    return part.kernel in kernels and part.provenance.get("device") == "cpu"


def before_torch_2_14(part: Part) -> bool:
    """Whether it was recorded before the release that `match="cpu"` stands for."""
    return release(part.provenance.get("torch")) < (2, 14, 1)


def with_options(part: Part, **changes: Any) -> Part:
    """The part as if it had been recorded with other options."""
    return dataclasses.replace(part, options=part.options | changes)


def with_changed(field: str, changes: dict[str, Any], part: Part) -> Part:
    """The same, for some of the entries of one option."""
    return with_options(part, **{field: part.options[field] | changes})
