"""For drivers: draws inputs, and writes the trace of a stateless kernel, a step for each call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parity.kernels.case import Case
from parity.kernels.data import draw
from parity.oracles.recorder import Tensors, device_provenance, provenance
from parity.trace.format import Step
from parity.trace.tensors import digest, frozen
from parity.trace.writer import TraceWriter

_LARGEST_IN_FULL = 4096


def write_calls(
    case: Case, path: Path, origin: dict[str, Any], calls: Iterable[tuple[Tensors, Tensors]]
) -> None:
    """`calls` gives the inputs and outputs of each. `origin` adds to the provenance."""
    origin = provenance() | device_provenance(torch.device(case.device)) | origin
    writer = TraceWriter(path, case.kernel, origin)
    for number, (inputs, outputs) in enumerate(calls):
        digests = {name: digest(tensor) for name, tensor in outputs.items()}
        small = {name: x for name, x in outputs.items() if x.numel() <= _LARGEST_IN_FULL}
        in_full = frozen(small) if number == 0 or (number + 1) % case.full_every == 0 else {}
        step = Step(number, {}, frozen(inputs), {}, digests, in_full)
        writer.append({"dtype": case.dtype, "arguments": case.options}, step)
    writer.close()


def drawn(case: Case, rng: np.random.Generator, kind: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Values of one kind, rounded to the case's dtype."""
    return torch.as_tensor(draw(rng, kind, shape, case.dtype)).to(getattr(torch, case.dtype))
