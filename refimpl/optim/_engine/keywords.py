"""Per-step keywords under Optax's protocol, which hands each to every transform of a chain."""

import warnings
from collections.abc import Iterable
from typing import Any

# Those of Optax's own transforms, and then those of every refimpl transform built so far.
_IN_USE = {"grad", "grad_fn", "loss", "obj_fn", "value", "value_fn"}


def declared(keywords: Iterable[str]) -> frozenset[str]:
    """A new transform's keywords, which the others of its chain will pass over in silence."""
    own = frozenset(keywords)
    _IN_USE.update(own)
    return own


def own_keywords(given: dict[str, Any], own: frozenset[str]) -> dict[str, Any]:
    """What `update` reads of its keywords. It warns of one that is likely to have no reader."""
    for name in sorted(given.keys() - _IN_USE):
        warnings.warn(
            f"update ignores {name}=; it takes {', '.join(sorted(own))}. Unless {name} is meant "
            "for a transform of your own in the same chain, it has no effect",
            stacklevel=3,
        )
    return {name: value for name, value in given.items() if name in own}
