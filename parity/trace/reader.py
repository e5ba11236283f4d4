"""Finds traces, checks their structure, and streams their steps as NumPy arrays."""

import collections
import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from parity.errors import InputError
from parity.files import safetensors_files
from parity.files.stored import naming
from parity.trace import format as fmt
from parity.trace.format import Caveat, Options, Step

_HEADER_FIELDS = {
    "kernel": str,
    "options": dict,
    "provenance": dict,
    "columns": dict,
    "part": int,
    "last": bool,
}


@dataclasses.dataclass(frozen=True)
class Part:
    """One file of a trace: consecutive steps under the same options.

    Attributes:
        constants: The scalars that have one value throughout.
        varying: The names of the other scalars.
        occasional: The names of the inputs that some step lacks.
    """

    path: Path
    kernel: str
    options: Options
    provenance: dict[str, Any]
    length: int
    constants: dict[str, float]
    varying: frozenset[str]
    occasional: frozenset[str]
    header: dict[str, Any]

    def has_input(self, name: str) -> bool:
        """Whether any step has this input."""
        return name in self.header["columns"]["inputs"]

    def steps(self) -> Iterator[Step[np.ndarray]]:
        """The steps, read one at a time."""
        columns = self.header["columns"]
        with _opened(self.path) as file:
            stored = collections.defaultdict(list)
            for key in file.keys():  # noqa: SIM118  (not a dict)
                if key.startswith(("before/", "after/")):
                    moment, number, name = key.split("/", 2)
                    stored[moment, int(number)].append(name)

            def tensors(moment: str, number: int) -> dict[str, np.ndarray]:
                names = stored[moment, number]
                return {name: file.get_tensor(f"{moment}/{number}/{name}") for name in names}

            tables = (file.get_tensor(key) for key in ("steps", "scalars", "inputs", "digests"))
            for number, scalars, inputs, digests in zip(*tables, strict=True):
                yield Step(
                    int(number),
                    {n: x for n, x in _row(columns["scalars"], scalars) if not math.isnan(x)},
                    {
                        name: file.get_tensor(f"input/{index}")
                        for name, index in _row(columns["inputs"], inputs)
                        if index != fmt.NO_INPUT
                    },
                    tensors("before", int(number)),
                    {n: x for n, x in _row(columns["digests"], digests) if x != fmt.NO_DIGEST},
                    tensors("after", int(number)),
                )


@dataclasses.dataclass(frozen=True)
class Trace:
    """A whole recording: a golden, or a user's run."""

    path: Path
    parts: list[Part]
    stopped: str | None = None
    caveats: tuple[Caveat, ...] = ()


def find_traces(path: Path) -> list[Path]:
    """The trace at `path`, or all traces below it."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    found = list(_walk(path)) if path.is_dir() else [path]
    if not found:
        raise InputError(f"{path}: holds no trace")
    return found


def open_trace(path: Path) -> Trace:
    """Read the headers, and make sure that no part is missing or from another run."""
    parts = [_read_part(file) for file in (_parts_in(path) if path.is_dir() else [path])]
    if not parts:
        raise InputError(f"{path}: the recording has no steps, or has not finished")
    for index, part in enumerate(parts):
        if part.header["part"] != index:
            raise InputError(f"{path}: truncated trace: {fmt.part_name(index)} is missing")
        if part.header.get("run") != parts[0].header.get("run"):
            raise InputError(f"{part.path}: belongs to another recording than {parts[0].path.name}")
    if not parts[-1].header["last"]:
        raise InputError(
            f"{path}: truncated trace: {fmt.part_name(len(parts))} is missing, "
            "or the recording has not finished"
        )
    stopped = parts[-1].header.get("stopped")
    caveats = {c["text"]: Caveat(**c) for part in parts for c in part.header.get("caveats", [])}
    parts = [part for part in parts if part.length]
    if not parts:
        raise InputError(f"{path}: the recording stopped before its first step: {stopped}")
    return Trace(path, parts, stopped, tuple(caveats.values()))


def _parts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(fmt.PART_PATTERN))


def _walk(folder: Path) -> Iterator[Path]:
    if _parts_in(folder) or (folder / fmt.STARTED).exists():
        yield folder
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry)
        elif entry.suffix == fmt.SUFFIX:
            yield entry


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with naming(path):
        handle = safetensors_files.checked(path)
    try:
        with handle as file:
            yield file
    except InputError:
        raise
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: truncated trace ({error})") from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged trace ({type(error).__name__}: {error})") from None


def _read_part(path: Path) -> Part:
    with _opened(path) as file:
        metadata = file.metadata() or {}
        if fmt.VERSION_KEY not in metadata:
            raise InputError(f"{path}: a safetensors file, but not a parity trace")
        if (version := int(metadata[fmt.VERSION_KEY])) > fmt.VERSION:
            raise InputError(
                f"{path}: trace format {version} is newer than this parity, which reads up to "
                f"{fmt.VERSION}: upgrade refimpl"
            )
        header = json.loads(metadata["header"])
        for field, kind in _HEADER_FIELDS.items():
            if not isinstance(header[field], kind):
                raise TypeError(f"the header's {field} is no {kind.__name__}")
        length = len(file.get_tensor("steps"))
        if not length and not (header["last"] and header.get("stopped")):
            raise InputError(f"{path}: the trace has no steps")
        columns = header["columns"]
        scalars = dict(zip(columns["scalars"], file.get_tensor("scalars").T, strict=True))
        inputs = dict(zip(columns["inputs"], file.get_tensor("inputs").T, strict=True))
        constants = {name: float(x[0]) for name, x in scalars.items() if (x == x[0]).all()}
    return Part(
        path,
        header["kernel"],
        header["options"],
        header["provenance"],
        length,
        constants,
        frozenset(scalars.keys() - constants.keys()),
        frozenset(name for name, column in inputs.items() if (column == fmt.NO_INPUT).any()),
        header,
    )


def _row(names: list[str], values: np.ndarray) -> Iterator[tuple[str, Any]]:
    return zip(names, values.tolist(), strict=True)
