"""Runs a case on FBGEMM's `permute_multi_embedding`, forward and backward."""

from collections.abc import Sequence
from pathlib import Path

import fbgemm_gpu
import torch

from parity.kernels.permute import PermuteCase
from parity.oracles.calls import drawn, write_calls
from parity.oracles.recorder import Tensors


def run(case: PermuteCase, path: Path) -> None:
    """Record the case at `path`."""
    rng = case.generator()
    keys, lengths, groups = (case.options[name] for name in ("keys", "lengths", "groups"))

    def floats(width: int) -> torch.Tensor:
        return drawn(case, rng, case.data, (case.batch, width))

    def call() -> tuple[Tensors, Tensors]:
        pooled = [floats(sum(widths)).requires_grad_() for widths in lengths]
        plan = torch.ops.fbgemm.kt_regroup_arguments(pooled[0], keys, lengths, groups)
        outputs = torch.ops.fbgemm.permute_multi_embedding(pooled, *plan)
        grads = [floats(output.shape[1]) for output in outputs]
        pooled_grads = torch.autograd.grad(outputs, pooled, grads)
        inputs = _named(pooled=pooled, grad_out=grads)
        return inputs, _named(output=outputs, pooled_grad=pooled_grads)

    write_calls(case, path, {"fbgemm": fbgemm_gpu.__version__}, (call() for _ in range(case.steps)))


def _named(**lists: Sequence[torch.Tensor]) -> Tensors:
    return {f"{i}/{name}": x for name, tensors in lists.items() for i, x in enumerate(tensors)}
