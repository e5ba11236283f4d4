"""Runs a case on `clip_grad_norm_`."""

from pathlib import Path

import torch

from parity.kernels.reductions.cases import ReductionCase
from parity.kernels.reductions.driver import patterns, spread_tensor, threads
from parity.oracles.calls import write_calls
from parity.oracles.recorder import Tensors


def run(case: ReductionCase, path: Path) -> None:
    """Record the case at `path`."""

    @threads(1)
    def compute(pattern: torch.Tensor) -> Tensors:
        shapes = enumerate(case.options["shapes"])
        grads = [spread_tensor(pattern.roll(i), shape).to(case.device) for i, shape in shapes]
        params = [torch.zeros_like(grad) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        limits = case.options["max_norm"], float(case.options["norm_type"])
        total_norm = torch.nn.utils.clip_grad_norm_(params, *limits)
        return {"total_norm": total_norm, "clipped": torch.cat([x.flatten() for x in grads])}

    write_calls(case, path, {}, (({"pattern": x}, compute(x)) for x in patterns(case)))
