"""What the families share in calling a user's kernel, as docs/testing.md specifies."""

from collections.abc import Callable
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
Kernel = Callable[..., Any]
"""Takes keywords, and gives an array or a dict. All arrays are NumPy's."""


def named_outputs(result: Any, main: str, is_list: bool = False) -> dict[str, Any]:
    """A result that is no dict is the `main` output."""
    if isinstance(result, list | tuple) and not is_list:
        raise TypeError(f"the kernel must return {main!r} or a dict of outputs, not a sequence")
    named = result if isinstance(result, dict) else {main: result}
    return {name: x for name, x in named.items() if x is not None}


def in_lists(tensors: Tensors) -> dict[str, Any]:
    """`0/weights` and `1/weights` become the list `weights`."""
    lists: dict[str, Any] = {name: x for name, x in tensors.items() if "/" not in name}
    numbered = (name.split("/") for name in tensors if "/" in name)
    for index, name in sorted(numbered, key=lambda parts: int(parts[0])):
        lists.setdefault(name, []).append(tensors[f"{index}/{name}"])
    return lists


def from_lists(named: dict[str, Any]) -> Tensors:
    """The inverse of `in_lists`."""
    tensors: Tensors = {}
    for name, x in named.items():
        is_list = isinstance(x, list | tuple)
        tensors |= {f"{i}/{name}": each for i, each in enumerate(x)} if is_list else {name: x}
    return tensors
