"""Rewrites a pickle of protocol 3 to 5 in protocol 2, which PyTorch's weights-only loader reads.

Nothing is unpickled here. Instructions are translated one by one, and that loader judges them.
"""

import pickle
import pickletools
from typing import IO

from parity.files import stand_ins

_TEXT = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_BYTES = {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8"}


def in_protocol_2(file: IO[bytes]) -> bytes:
    """The next pickle of a file. A damaged one raises `ValueError` or `LookupError`."""
    # The loader cannot pop the two strings that name a class. So every string is memoized ahead
    # of the body, where it is then only fetched, and a fetch can be left out.
    strings: dict[int, str] = {}
    body: list[bytes | str | int] = []  # Instructions, a string, or an index of the memo.
    marks: list[int] = []
    memoized, start = 0, file.tell()
    for opcode, argument, _ in pickletools.genops(file):
        name, end = opcode.name, file.tell()
        mark = marks.pop() if pickletools.markobject in opcode.stack_before else None
        if name == "MARK":
            marks.append(len(body))
        if name in _TEXT:
            body.append(str(argument))
        elif name == "MEMOIZE":
            if isinstance(body[-1], str):
                strings[memoized], body[-1] = body[-1], memoized
            else:
                body.append(_put(memoized))
            memoized += 1
        elif name in ("BINGET", "LONG_BINGET") and isinstance(argument, int):
            body.append(argument)
        elif name == "STACK_GLOBAL":
            module, member = (strings[x] if isinstance(x, int) else str(x) for x in body[-2:])
            body[-2:] = [_global(module, member)]
        elif name in _BYTES and isinstance(argument, bytes):
            body.append(_bytes(argument))
        elif name == "BYTEARRAY8" and isinstance(argument, bytearray):
            body.append(_call("builtins", "bytearray", _bytes(argument)))
        elif name == "EMPTY_SET":
            body.append(_call(stand_ins.__name__, "Set", b""))
        elif name == "ADDITEMS":
            body.append(pickle.TUPLE + pickle.BUILD)
        elif name == "FROZENSET" and mark is not None:
            body[mark] = _global("builtins", "frozenset") + pickle.MARK
            body.append(pickle.TUPLE + pickle.TUPLE1 + pickle.REDUCE)
        elif name not in ("PROTO", "FRAME"):
            file.seek(start)
            body.append(file.read(end - start))
        start = end
    ahead = [_text(text) + _put(index) for index, text in strings.items()]
    return b"".join([pickle.PROTO, b"\2", *ahead, *map(_instructions, body)])


def _instructions(part: bytes | str | int) -> bytes:
    if isinstance(part, int):
        return pickle.LONG_BINGET + part.to_bytes(4, "little")
    return _text(part) if isinstance(part, str) else part


def _put(index: int) -> bytes:
    return pickle.LONG_BINPUT + index.to_bytes(4, "little")


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _bytes(data: bytes | bytearray) -> bytes:
    return _call("_codecs", "encode", _text(data.decode("latin1")) + _text("latin1"))


def _global(module: str, member: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{member}\n".encode()


def _call(module: str, member: str, arguments: bytes) -> bytes:
    return _global(module, member) + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE
