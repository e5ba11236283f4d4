"""Writes the trace of a stateless kernel: a step for each call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from parity.cases import Case
from parity.oracles.recorder import Tensors, provenance
from parity.trace.format import Step
from parity.trace.writer import TraceWriter, digest, frozen


def write_calls(
    case: Case, path: Path, origin: dict[str, Any], calls: Iterable[tuple[Tensors, Tensors]]
) -> None:
    """`calls` gives the inputs and outputs of each. `origin` adds to the provenance."""
    writer = TraceWriter(path, case.kernel, provenance() | {"device": "cpu"} | origin)
    for number, (inputs, outputs) in enumerate(calls):
        digests = {name: digest(tensor) for name, tensor in outputs.items()}
        in_full = frozen(outputs) if number == 0 or (number + 1) % case.full_every == 0 else {}
        step = Step(number, {}, frozen(inputs), {}, digests, in_full)
        writer.append({"dtype": case.dtype, "arguments": case.options}, step)
    writer.close()
