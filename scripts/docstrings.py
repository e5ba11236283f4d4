"""For the API reference: the habits of our docstrings, in the form that Griffe parses."""

import re
from typing import Any

import griffe

_SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+)(:.*(?:\n {5,}.*)*)", re.MULTILINE)


class Normalise(griffe.Extension):
    """`Example:` holds doctests, `::` opens a formula, and `a, b: text` covers two arguments."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
            text = text.replace("::\n", ":\n")
            obj.docstring.value = _SHARED_ENTRY.sub(_one_entry_each, text)


def _one_entry_each(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}{entry[2]}" for name in entry[1].split(", "))
