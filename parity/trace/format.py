"""What the reader and the writer of traces agree on."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

VERSION = 1
VERSION_KEY = "parity_trace"
SUFFIX = ".safetensors"
PART_PATTERN = "part-[0-9]*" + SUFFIX
# Marks a recording that is not closed yet, and holds the space to close it on a full disk.
STARTED = ".recording"
TABLES = ("steps", "scalars", "inputs", "digests")
NO_INPUT = -1
NO_DIGEST = 0
# A table's lookup is no part of its state, and a recorder cannot capture it at every step.
OCCASIONAL_OUTPUTS = frozenset({"output", "per_sample_grad"})

_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}

Tensor = TypeVar("Tensor")


@dataclasses.dataclass
class Step(Generic[Tensor]):
    """One call of a kernel.

    Attributes:
        before: All weights and state, if they are not what the step before left.
        after: The outputs in full, at chosen steps.
    """

    number: int
    scalars: dict[str, float]
    inputs: dict[str, Tensor]
    before: dict[str, Tensor]
    digests: dict[str, int]
    after: dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Caveat:
    """A known cause for which the bits may differ from `step` on.

    Attributes:
        unverified: Whether a mismatch then says nothing against upstream or refimpl.
    """

    step: int
    text: str
    unverified: bool = False


Options = dict[str, Any]


def part_name(index: int) -> str:
    """The file name of a part within a trace's folder."""
    return f"part-{index:06d}{SUFFIX}"


def digest(dtype: str, bits: np.ndarray) -> int:
    """64 bits that stand for a tensor, given as signed integers. All NaNs count as one."""
    if dtype in _FRACTION_BITS:
        largest = np.iinfo(bits.dtype).max
        infinity = largest >> _FRACTION_BITS[dtype] << _FRACTION_BITS[dtype]
        bits = np.where((bits & largest) > infinity, bits.dtype.type(largest), bits)
    state = hashlib.sha256(f"{dtype}{list(bits.shape)}".encode())
    state.update(np.ascontiguousarray(bits).reshape(-1).data)
    return int.from_bytes(state.digest()[:8], "little", signed=True) or 1


def checksum(
    header: Mapping[str, Any], tables: Mapping[str, np.ndarray], keys: Iterable[str]
) -> str:
    """Stands for a part's structure: its place in the trace, and what it holds for each step."""
    structure = [
        [header["part"], header["last"], header.get("stopped")],
        [header["columns"][table] for table in TABLES[1:]],
        sorted(keys),
        tables["steps"].tolist(),
    ]
    state = hashlib.sha256(json.dumps(structure).encode())
    state.update(tables["inputs"].astype("<i4").tobytes())
    state.update(np.isnan(tables["scalars"]).tobytes())
    state.update((tables["digests"] == NO_DIGEST).tobytes())
    return state.hexdigest()[:16]
