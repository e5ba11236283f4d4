"""Runs a case on `torch.nn.functional.embedding_bag`, forward and backward."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parity.bench.torch_side import Timed, tensor_of
from parity.kernels.bags.cases import BagCase
from parity.kernels.bags.workloads import Bag
from parity.kernels.data import zipf
from parity.kernels.workload import Arrays, filled
from parity.oracles.calls import drawn, write_calls
from parity.oracles.recorder import Tensors


def run(case: BagCase, path: Path) -> None:
    """Record the case at `path`."""
    origin = {"dot_order": dot_order()} if not case.build.on_gpu else {}
    write_calls(case, path, origin, _calls(case))


def call(inputs: Tensors, options: dict[str, Any]) -> Tensors:
    """The result, the gradients if `inputs` has `grad_out`, and a weight that was changed."""
    weight, scales = inputs["weight"].clone().requires_grad_(), inputs.get("per_sample_weights")
    scales = None if scales is None else scales.clone().requires_grad_()
    output = torch.nn.functional.embedding_bag(
        inputs["input"], weight, inputs.get("offsets"), per_sample_weights=scales, **options
    )
    outputs = {"output": output} | ({} if options.get("max_norm") is None else {"weight": weight})
    if "grad_out" in inputs:
        learned = {"weight_grad": weight} | ({} if scales is None else {"per_sample_grad": scales})
        grads = torch.autograd.grad(output, list(learned.values()), inputs["grad_out"])
        outputs |= {name: grad.to_dense() for name, grad in zip(learned, grads, strict=True)}
    return outputs


def dot_order() -> str:
    """A fingerprint of the BLAS's dot product, whose kernel depends on the processor's maker."""
    sums = []
    for dtype in (torch.float32, torch.float64):
        terms = torch.tensor(
            [(-1) ** i * (1 + i * i % 7) / 3 ** (i % 5) for i in range(203)], dtype=dtype
        )
        sums += [
            torch.dot(terms[shift:], terms.flip(0)[: -shift or None]).item() for shift in (0, 1)
        ]
    return f"{hash(tuple(sums)) % 2**32:08x}"


def _calls(case: BagCase) -> Iterator[tuple[Tensors, Tensors]]:
    rng, count = case.generator(), int(np.prod(case.ids))

    constant = {"weight": drawn(case, rng, case.data, case.shape)}
    if case.weighted:
        constant["per_sample_weights"] = drawn(case, rng, "normal", case.ids)
    if not case.unused:
        bags = case.bags if len(case.ids) == 1 else case.ids[0]
        constant["grad_out"] = drawn(case, rng, "normal", (bags, case.shape[1]))

    for _ in range(case.steps):
        ids = zipf(rng, case.shape[0], count)
        if case.pattern == "organ-pipe":
            ids = np.minimum(np.arange(count), np.arange(count)[::-1]) // 8
        elif case.pattern == "distinct":
            ids = rng.permutation(case.shape[0])[:count]
        inputs = constant | {"input": torch.as_tensor(ids.reshape(case.ids), dtype=torch.int32)}
        if len(case.ids) == 1:
            end = count - case.unused
            offsets = [0, *np.sort(rng.integers(0, end + 1, case.bags - 1))]
            offsets += [end] * case.options.get("include_last_offset", False)
            inputs["offsets"] = torch.tensor(offsets, dtype=torch.int32)
        yield inputs, call({name: x.to(case.device) for name, x in inputs.items()}, case.options)


def benchmark(work: Bag, inputs: Arrays, device: torch.device) -> Timed:
    weight = tensor_of(filled(inputs["weight"], (work.rows, work.dim)), work.dtype, device)
    grad_out = tensor_of(filled(inputs["grad_out"], (work.bags, work.dim)), work.dtype, device)
    indices, offsets = (torch.tensor(inputs[x], device=device) for x in ("indices", "offsets"))
    weight.requires_grad_()

    def step() -> Tensors:
        output = torch.nn.functional.embedding_bag(indices, weight, offsets, mode=work.mode)
        return {"output": output, "weight_grad": torch.autograd.grad(output, weight, grad_out)[0]}

    return step, dict
