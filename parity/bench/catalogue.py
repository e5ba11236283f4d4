"""The named workloads of all families, and their way to another process."""

import dataclasses
from typing import Any

from parity.kernels import SPECS, spec_of
from parity.kernels.workload import Workload

ENTRIES = {entry.name: entry for spec in SPECS for entry in spec.benchmarks}


def encode(workload: Workload) -> dict[str, Any]:
    """For JSON."""
    return {"family": type(workload).__name__.lower()} | dataclasses.asdict(workload)


def decode(fields: dict[str, Any]) -> Workload:
    """The inverse of `encode`."""
    kind = type(spec_of(fields["kernel"]).benchmarks[0].workload)
    return kind.decoded({name: x for name, x in fields.items() if name != "family"})
