"""Runs a case on one of PyTorch's optimizers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from parity.cases.data import draw
from parity.cases.dense import DenseCase
from parity.oracles.recorder import in_full
from parity.oracles.torch_recorder import OptimizerRecorder

_CLASSES = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "adagrad": "Adagrad"}


def run(case: DenseCase, path: Path) -> None:
    """Record the case at `path`."""
    rng = case.generator()

    def tensors(kind: str) -> list[torch.Tensor]:
        drawn = [torch.as_tensor(draw(rng, kind, shape, case.dtype)) for shape in case.shapes]
        order = torch.channels_last if case.channels_last else torch.preserve_format
        rounded = [x.to(getattr(torch, case.dtype), memory_format=order) for x in drawn]
        return [x.to(case.device) for x in rounded]

    params = tensors(case.weights)
    gradients = [tensors(case.data) for _ in range(case.cycle)]
    optimizer = optimizer_of(case, params)
    scheduler = None
    if case.scheduler:
        scheduler = getattr(torch.optim.lr_scheduler, case.scheduler[0])(
            optimizer, **case.scheduler[1]
        )

    with _modes(case), in_full(OptimizerRecorder(optimizer, path, case.steps, case.full_every)):
        for step in range(case.steps):
            silent = case.silent_from is not None and step >= case.silent_from
            for param, grad in zip(params, gradients[step % case.cycle], strict=True):
                param.grad = torch.zeros_like(grad) if silent else grad.clone()
            if step in case.absent:
                params[0].grad = None
            if case.loss_scale is not None:
                optimizer.grad_scale = torch.tensor(case.loss_scale, device=case.device)
                optimizer.found_inf = torch.tensor(float(step in case.overflows)).to(case.device)
            optimizer.step()
            if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                scheduler.step(rng.random())
            elif scheduler:
                scheduler.step()


def optimizer_of(case: DenseCase, params: list[torch.Tensor]) -> Any:
    """PyTorch's, with the case's options and groups."""
    groups: list[dict[str, Any]] = [{"params": params}]
    if case.second_group is not None:
        groups = [{"params": params[:-1]}, {"params": params[-1:]} | case.second_group]
    rate = {"lr": torch.tensor(0.013, device=case.device)} if case.tensor_lr else {}
    optimizer = getattr(torch.optim, _CLASSES[case.kernel])(
        groups, **{"fused": True} | case.options | rate
    )
    # torch 2.11 ships Adagrad's CUDA kernel, and only this check stands in front of it.
    optimizer._need_device_dtype_check_for_fused = False
    for param in params if case.state_dtype else ():
        zeros = torch.zeros_like(param, dtype=getattr(torch, str(case.state_dtype)))
        step = torch.zeros((), device=case.device)
        optimizer.state[param] = {"step": step, "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
    return optimizer


@contextlib.contextmanager
def _modes(case: DenseCase) -> Iterator[None]:
    # Flushing is set for one thread only. Deterministic mode fills torch.empty with NaN.
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if case.flush_denormal else case.threads or threads)
    torch.set_flush_denormal(case.flush_denormal)
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
