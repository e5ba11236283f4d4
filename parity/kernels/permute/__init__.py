"""FBGEMM's `permute_multi_embedding`, forward and backward."""

import dataclasses

from parity.kernels.case import Case
from parity.kernels.spec import KernelSpec

_REGROUP = {
    "keys": [["a", "b", "c"], ["d", "e"]],
    "lengths": [[4, 1, 7], [3, 8]],
    "groups": [["e", "a"], ["c", "a", "d"], ["b", "a", "e"]],
}


@dataclasses.dataclass(frozen=True)
class PermuteCase(Case):
    """`options` are the keys, lengths and groups."""

    library = "fbgemm"

    steps: int = 2
    batch: int = 5


_CASES = (
    PermuteCase("permute", "float32", "repeats", _REGROUP, data="special"),
    PermuteCase("permute", "bfloat16", "repeats", _REGROUP),
)
SPEC = KernelSpec(__name__, _CASES, samples=("fbgemm/permute-float32-repeats",))
