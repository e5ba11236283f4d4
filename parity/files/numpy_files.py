""".npy files, and .npz files, which are zip archives of them. Nothing is ever unpickled."""

import contextlib
import functools
import io
import json
import re
import shutil
import tempfile
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from parity.errors import InputError
from parity.files import dtypes, fortran, trees
from parity.files.stored import Stored, checked_bytes, in_sequence, naming

MAX_HEADER_BYTES = 10_000
MAX_TEXT_BYTES = 100_000_000
# Deflate cannot do better.
MAX_COMPRESSION = 1032
_METADATA = "__parity__.json"

Opener = Callable[[], IO[bytes]]


def read(path: Path, resources: contextlib.ExitStack) -> Any:
    """The file's tree."""
    if path.suffix.lower() == ".npy":
        return _entry(path, trees.BARE_NAME, lambda: path.open("rb"), path.stat().st_size, None)
    try:
        archive = resources.enter_context(zipfile.ZipFile(path))
    except (NotImplementedError, ValueError) as error:
        raise zipfile.BadZipFile(error) from None
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        if member.filename in members:
            raise InputError(f"two entries have the name {member.filename!r}")
        if member.file_size > MAX_COMPRESSION * min(member.compress_size, path.stat().st_size):
            raise InputError(
                f"{member.filename!r} claims {member.file_size:,} bytes: the limit is "
                f"{MAX_COMPRESSION} times its size in the archive"
            )
        members[member.filename] = member
    metadata = _metadata(archive, members.pop(_METADATA)) if _METADATA in members else {}
    arrays = {}
    for filename, member in members.items():
        if not filename.endswith(".npy"):
            raise InputError(f"a zip archive, but not an .npz file: it holds {filename!r}")
        name, opener = filename.removesuffix(".npy"), functools.partial(_open, archive, member)
        dtype = metadata.get("dtypes", {}).get(name)
        arrays[name] = _entry(path, name, opener, member.file_size, dtype)
    return trees.decode(metadata, arrays)


def write(path: Path, tree: Any) -> None:
    """Write a tree of `savable` leaves as an .npz file."""
    metadata, arrays = trees.encode(tree)
    extended = {name: x.dtype.name for name, x in arrays.items() if dtypes.is_extension(x.dtype)}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_METADATA, json.dumps({**metadata, "dtypes": extended}))
        for name, array in arrays.items():
            if zipfile.ZipInfo(name).filename != name:
                raise InputError(f"{name!r} cannot be a name in a zip archive")
            raw = array.view(f"V{array.itemsize}") if name in extended else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, raw, allow_pickle=False)


def _open(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{member.filename!r} cannot be unpacked ({error})") from None


def _metadata(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> dict[str, Any]:
    _check_text(_METADATA, member.file_size)
    with _open(archive, member) as file:
        text = file.read()
    try:
        metadata = json.loads(text)
        names = metadata.get("dtypes", {}).items()
        return metadata | {"dtypes": {key: np.dtype(getattr(ml_dtypes, x)) for key, x in names}}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"damaged tree ({type(error).__name__}: {error})") from None


def _check_text(name: str, length: int) -> None:
    if length > MAX_TEXT_BYTES:
        raise InputError(f"{name!r} claims {length:,} bytes of text: the limit is 100 MB")


def _header(name: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        is_short = npy.read_magic(file) == (1, 0)
        # NumPy would read the whole header before it looks at its size.
        prefix = file.read(2 if is_short else 4)
        length = int.from_bytes(prefix, "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        header = file.read(length)
        # NumPy writes this name for float8_e5m2, and for no other type, but cannot read it.
        known, is_e5m2 = re.subn(rb"(?<='descr': ')[<>|]f1'", b"|V1'", header)
        read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(io.BytesIO(prefix + known))
        return shape, is_fortran, np.dtype(ml_dtypes.float8_e5m2) if is_e5m2 else dtype
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        cause = f"truncated, or not in NumPy's format: {name!r} has a bad header ({error})"
        raise InputError(cause) from None


def _dtype(name: str, written: np.dtype, recorded: np.dtype | None) -> np.dtype:
    """NumPy writes ml_dtypes' types as raw bytes. Of two bytes there is only bfloat16."""
    if written.hasobject:
        raise InputError(f"{name!r} holds pickled objects, which are never loaded")
    if written.kind == "V" and written.names is None:
        if recorded is not None and recorded.itemsize == written.itemsize:
            return recorded
        if written.itemsize == 2:
            return np.dtype(ml_dtypes.bfloat16)
        raise InputError(
            f"{name!r} is raw bytes, as NumPy saves every float8 but e5m2 alike: "
            "save it with parity.save"
        )
    if not (dtypes.is_numeric(written) or (written.kind in "US" and written.itemsize)):
        raise InputError(f"{name!r} has the dtype {written}, which is neither numbers nor text")
    return written


def _entry(path: Path, name: str, opener: Opener, length: int, recorded: np.dtype | None) -> Any:
    """A `Stored`, or for text its plain value."""
    with opener() as file:
        shape, is_fortran, written = _header(name, file)
        start, dtype = file.tell(), _dtype(name, written, recorded)
        needed = checked_bytes(name, shape, dtype)
        if needed != length - start:
            cause = "truncated" if needed > length - start else "more data than one array"
            raise InputError(f"{cause}: {name!r} needs {needed:,} bytes and has {length - start:,}")
        if dtype.kind in "US":
            _check_text(name, needed)
            text = np.frombuffer(file.read(), dtype)
            return text.reshape(shape, order="F" if is_fortran else "C").tolist()

    def pieces(elements: int) -> Iterator[np.ndarray]:
        with naming(path), opener() as file:
            file.read(start)
            if not is_fortran or len(shape) < 2:
                yield from in_sequence(file, dtype, needed // dtype.itemsize, elements)
            elif isinstance(file, zipfile.ZipExtFile):
                # An archive's member can only be read from its start.
                with tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(file, unpacked)
                    unpacked.seek(0)
                    yield from fortran.in_c_order(unpacked, shape, dtype, elements)
            else:
                yield from fortran.in_c_order(file, shape, dtype, elements)

    return Stored(shape, dtype.newbyteorder("="), pieces)
