"""Which upstream builds each `match` stands for."""

import re
from typing import Any

_COVERED = {
    "device": ("cpu",),
    "machine": ("x86_64",),
    "system": ("Linux",),
    "instruction_set": ("AVX2",),
}
_COVERED_RELEASES = {"torch": ((2, 13, 0), (2, 14, 1)), "fbgemm": ((1, 8, 0),)}
_GPU_RELEASES = {"torch": ((2, 10, 0), (2, 11, 0), (2, 14, 1)), "fbgemm": ((1, 8, 0),)}
_COVERED_GPUS = ("H100", "H200", "MI300X")
# What `oracles.bag_driver.dot_order` gives where the goldens were recorded.
_COVERED_DOT_ORDER = "6d438e4d"


def release(version: Any) -> tuple[int, ...]:
    """`"2.13.0+cpu"` as `(2, 13, 0)`."""
    return tuple(int(number) for number in re.findall(r"\d+", str(version))[:3])


def library_of(provenance: dict[str, Any]) -> str:
    """Whose kernel a trace is of."""
    return "fbgemm" if "fbgemm" in provenance else "torch"


def match_of(provenance: dict[str, Any]) -> str:
    """The `match` that comes nearest to this build."""
    device = provenance.get("device")
    if device == "cuda" and release(provenance.get("torch")) < (2, 11):
        return "cuda-2.10"
    return device if device in ("cuda", "rocm") else "cpu"


def has_another_dot(provenance: dict[str, Any]) -> bool:
    """Whether its BLAS adds up a dot product in another order than MKL on an AMD processor."""
    return provenance.get("dot_order", _COVERED_DOT_ORDER) != _COVERED_DOT_ORDER


def uncovered(provenance: dict[str, Any]) -> list[str]:
    """What sets this build apart from those whose arithmetic refimpl has, or is not known."""
    return [f"{key} {provenance.get(key, 'unknown')}" for key in _uncovered_keys(provenance)]


def is_foreign(provenance: dict[str, Any]) -> bool:
    """Whether the trace itself names a build that no `match` covers, such as one for Arm.

    A mismatch is then `unverified`. Silence excuses nothing: such a trace must match or fail.
    """
    return any(key in provenance for key in _uncovered_keys(provenance))


def _uncovered_keys(provenance: dict[str, Any]) -> list[str]:
    library = library_of(provenance)
    if match_of(provenance) == "cpu":
        keys = [key for key, covered in _COVERED.items() if provenance.get(key) not in covered]
        releases = _COVERED_RELEASES
    else:
        keys = [] if any(name in str(provenance.get("gpu")) for name in _COVERED_GPUS) else ["gpu"]
        releases = _GPU_RELEASES
    if release(provenance.get(library)) not in releases[library]:
        keys.append(library)
    return keys
