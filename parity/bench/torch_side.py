"""PyTorch's and FBGEMM's sides. Like the oracles, this never imports JAX."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from parity.bench.worker import Runner
from parity.kernels import spec_of
from parity.kernels.workload import Arrays, Workload
from parity.oracles.recorder import Tensors, device_provenance, provenance
from parity.trace.tensors import named_bits

# A call that gives its results, and what reads the state.
Timed = tuple[Callable[[], Tensors], Callable[[], Tensors]]


def start(threads: int) -> dict[str, Any]:
    """Describe this build."""
    torch.set_num_threads(threads)
    return provenance()


def build(side: str, workload: Workload, inputs: Arrays, on_gpu: bool) -> Runner:
    """It runs on a GPU if that is wanted and there is one; FBGEMM's oracle is its CPU build."""
    on_gpu = on_gpu and side == "torch" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    step, state = spec_of(workload.kernel).load("driver").benchmark(workload, inputs, device)
    results: Tensors = {}

    def call() -> None:
        nonlocal results
        results = step()
        if on_gpu:
            torch.cuda.synchronize()

    def tensors() -> dict[str, Any]:
        return {name: functools.partial(named_bits, x) for name, x in (state() | results).items()}

    origin = provenance() | device_provenance(device)
    if side == "fbgemm":
        import fbgemm_gpu

        origin["fbgemm"] = fbgemm_gpu.__version__
    return Runner(call, tensors, {"provenance": origin})


def release() -> None:
    """Give back what the last workload held."""
    gc.collect()
    torch.cuda.empty_cache()


def tensor_of(bits: np.ndarray, dtype: str, device: torch.device) -> torch.Tensor:
    """A copy, which has the alignment of PyTorch's own tensors."""
    return torch.from_numpy(bits).view(getattr(torch, dtype)).to(device, copy=True)
