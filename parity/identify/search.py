"""Finds the variants that reproduce a trace."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parity.errors import InputError
from parity.identify import embeddings, kernels, optimizers, sums
from parity.identify.findings import Finding
from parity.identify.kernels import Kernel
from parity.identify.trial import Recording, Trial
from parity.replay import dense, replaying, tables
from parity.trace.reader import Part, open_only_trace


def identify(trace: str | os.PathLike[str]) -> list[Finding]:
    """Search the known variants of a trace's kernel for those that give all its bits.

    The trace's provenance is not read. Its hyperparameters are taken as they are.

    Returns:
        One finding or, for a reduction, one for each call in the trace. Print them to read them.
    """
    recording = Recording(open_only_trace(Path(trace)))
    with replaying(recording.trace), np.errstate(all="ignore"), warnings.catch_warnings():
        # Some variants ignore it on purpose.
        warnings.filterwarnings("ignore", "weight_decay has no effect")
        findings = [trial.finding() for trial in _trials(recording)]
    stopped, caveats = recording.trace.stopped, recording.trace.caveats
    for finding in findings:
        finding.notes.extend([f"the recording stopped early: {stopped}"] if stopped else [])
        if not finding.fits:
            finding.notes.extend(f"known cause, from step {x.step}: {x.text}" for x in caveats)
    return findings


def _trials(recording: Recording) -> Iterator[Trial]:
    parts, name = recording.parts, recording.parts[0].kernel
    if name in dense.KERNELS:
        yield optimizers.search(recording)
    elif name in sums.KERNELS:
        yield from sums.search(recording)
    else:
        trial = Trial(name, [recording])
        for kernel in _kernels(name, parts):
            kernels.search(trial, parts, kernel)
        yield trial


def _kernels(name: str, parts: list[Part]) -> Iterator[Kernel]:
    if name in tables.KERNELS:
        return embeddings.tables(parts)
    if name == "embedding_bag":
        return embeddings.bags(parts)
    if name == "clip_grad_norm":
        return (Kernel(name, {}, {"match": match}) for match in embeddings.MATCHES)
    raise InputError(f"{parts[0].path}: {name} only moves values, so there is nothing to identify")
