"""The one kind of error that the commands report without a traceback."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Bad usage or input. The message names the cause; the exit status is 2."""


def look_up(known: Mapping[str, T], kernel: str) -> T:
    """A kernel's entry. No name falls back on another's."""
    if kernel not in known:
        raise InputError(f"unknown kernel {kernel!r}: choose from {', '.join(known)}")
    return known[kernel]
