"""Runs a case on PyTorch's reductions."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from parity.bench.torch_side import Timed, tensor_of
from parity.errors import look_up
from parity.kernels.reductions.cases import REDUCTIONS, Call, ReductionCase, options_of
from parity.kernels.reductions.workloads import Reduction
from parity.kernels.workload import Arrays
from parity.oracles.calls import drawn, write_calls
from parity.oracles.recorder import Tensors
from parity.trace.patterns import spread
from parity.trace.tensors import bits_of

Reducer = Callable[[torch.Tensor], torch.Tensor]


def run(case: ReductionCase, path: Path) -> None:
    """Record the case at `path`."""
    calls = [(call, reducer(case.kernel, call)) for call in case.options["calls"]]

    def compute(pattern: torch.Tensor) -> Tensors:
        outputs = {}
        for index, (call, function) in enumerate(calls):
            cancelling = call["axes"] if case.options["cancelling"] else None
            x = spread_tensor(pattern, call["shape"], cancelling)
            outputs[f"{index}/output"] = function(x.to(case.device))
        return outputs

    is_compiled = any("tiling" in call for call, _ in calls)
    origin = {"triton": importlib.import_module("triton").__version__} if is_compiled else {}
    write_calls(case, path, origin, (({"pattern": x}, compute(x)) for x in patterns(case)))


def patterns(case: ReductionCase) -> list[torch.Tensor]:
    """One for each step."""
    rng = case.generator()
    return [drawn(case, rng, case.data, (case.period,)) for _ in range(case.steps)]


def reducer(kernel: str, call: Call) -> Reducer:
    """PyTorch's function, with the arguments and the threads or the tiling of a call."""
    keywords = {"dim": list(call["axes"])} | look_up(REDUCTIONS, kernel) | options_of(call)
    function = torch.linalg.vector_norm if kernel == "norm" else getattr(torch, kernel)
    if "tiling" in call:
        from parity.kernels.reductions.inductor import compiled

        return compiled(lambda x: function(x, **keywords), call)
    return threads(call.get("threads", 1))(functools.partial(function, **keywords))


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """The number of threads decides how PyTorch cuts a reduction, however many cores there are."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def spread_tensor(
    pattern: torch.Tensor, shape: Sequence[int], cancelling: Sequence[int] | None = None
) -> torch.Tensor:
    """See `trace.patterns.spread`."""
    bits = spread(bits_of(pattern), shape, cancelling)
    return torch.from_numpy(bits).view(pattern.dtype)


def benchmark(work: Reduction, inputs: Arrays, device: torch.device) -> Timed:
    terms, reduce = tensor_of(work.terms(inputs), work.dtype, device), getattr(torch, work.kernel)
    return lambda: {"output": reduce(terms, work.axis)}, dict
