"""What the commands know of a family of kernels."""

import dataclasses
import importlib
from typing import Any, Literal

from parity.kernels.case import Case
from parity.kernels.workload import Entry


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """Declaring one imports neither torch nor JAX: the code of either side is loaded on demand.

    Attributes:
        package: Holds the modules that `load` names.
        samples: For each kernel, the name of the case that `parity hlo` takes to stand for it.
        has_defects: Whether it has a module `defects`.
        watches: The class that `parity.record` takes, if any: its name, and how a user knows it.
    """

    package: str
    cases: tuple[Case, ...]
    samples: tuple[str, ...]
    benchmarks: tuple[Entry, ...] = ()
    has_defects: bool = False
    watches: tuple[str, str] | None = None

    def load(
        self,
        part: Literal["driver", "recorder", "replay", "programs", "defects", "variants", "calls"],
    ) -> Any:
        """One of the family's modules. docs/architecture.md lists what each defines."""
        return importlib.import_module(f"{self.package}.{part}")
