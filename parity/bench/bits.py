"""Compares the state that refimpl's timed calls left with the one that upstream's left."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from parity import compare
from parity.bench.processes import Worker
from parity.bench.result import Bits, Result
from parity.builds import uncovered
from parity.defects import suspects
from parity.kernels.workload import Workload
from parity.trace.reader import Part


def known_defects(
    workload: Workload, inputs: Iterable[str], provenance: dict[str, Any]
) -> list[str]:
    """Those that a trace of this workload, from that build, could show."""
    part = Part(
        Path(), workload.kernel, workload.trace_options, provenance, 0, {}, frozenset(),
        frozenset(), {"columns": {"inputs": list(inputs)}},
    )  # fmt: skip
    return [f"{defect.name}: {defect.summary}" for defect in suspects([part])]


def check(result: Result, workers: dict[str, Worker], peer: str, folder: Path) -> None:
    """Fill in the verdict, from every tensor that upstream has."""
    pair = {side: workers[side] for side in (peer, "refimpl")}
    for side, worker in pair.items():
        worker.send("digests", side=side)
    theirs, ours = (worker.receive() for worker in pair.values())
    wrong = [name for name, digest in theirs.items() if ours.get(name) != digest]
    result.tensors = len(theirs)
    if apart := uncovered(result.sides[peer].provenance or {}):
        result.notes.append(f"the peer is a build that no match covers: {', '.join(apart)}")
    if wrong:
        result.bits = Bits.FAIL
        detail = _located(wrong[0], pair, folder) if wrong[0] in ours else f"no {wrong[0]}"
        result.notes.append(
            f"{len(wrong)} of {len(theirs)} tensors differ after {result.calls} calls; {detail}"
        )
    elif theirs:
        result.bits = Bits.EXACT


def _located(name: str, pair: dict[str, Worker], folder: Path) -> str:
    tensors = []
    for side, worker in pair.items():
        path = folder / f"{side}.npy"
        dtype = worker.ask("save", side=side, name=name, path=str(path))
        tensors.append(np.load(path).view(dtype))
    kinds = [f"{x.dtype}{list(x.shape)}" for x in tensors]
    found = compare.difference(*tensors) if kinds[0] == kinds[1] else None
    if found is None:
        return f"{name}: upstream {kinds[0]}, refimpl {kinds[1]}"
    distance = "a NaN" if found.max_ulp is None else f"up to {found.max_ulp} ULP"
    return (
        f"{name} in {found.count} of {tensors[0].size} elements, by {distance}, first at "
        f"{list(found.index)}: upstream {found.expected}, refimpl {found.actual}"
    )
