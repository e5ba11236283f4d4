"""Records a `torch.optim` optimizer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from parity.errors import InputError
from parity.kernels.optimizers import OPTIMIZERS, limits
from parity.kernels.optimizers.optimizer import LOSS_SCALING, ROOT_ERROR, with_betas_apart
from parity.kernels.optimizers.step_calls import StepCalls, refuse_compiled
from parity.oracles.recorder import Recorder, Tensors, device_provenance
from parity.trace.format import Options
from parity.trace.tensors import bits_of, dtype_name, frozen

_KERNELS = {getattr(torch.optim, record.name): name for name, record in OPTIMIZERS.items()}


class OptimizerRecorder(Recorder):
    """A step is a call of `optimizer.step`."""

    def _identify(self) -> tuple[str, dict[str, Any]]:
        kernels = [_KERNELS[kind] for kind in type(self._source).__mro__ if kind in _KERNELS]
        if not kernels:
            *others, last = sorted(record.name for record in OPTIMIZERS.values())
            raise InputError(
                f"cannot record {type(self._source).__name__}: refimpl has PyTorch's "
                f"{', '.join(others)} and {last}"
            )
        self._record = OPTIMIZERS[kernels[0]]
        refuse_compiled(self._source)
        self._device = self._only_device()
        self._settings()
        return kernels[0], device_provenance(self._device)

    def _attach(self) -> None:
        self._is_overridden = False
        if type(self._source) not in _KERNELS:
            self._caveat(f"{type(self._source).__name__} is a subclass of PyTorch's optimizer")
        StepCalls(
            self._source,
            self._attachment,
            is_eager=self._is_eager,
            safely=self._safely,
            start=self._start,
            after_closure=self._after_closure,
            end=self._end,
        )

    def _state(self) -> Tensors:
        return {
            f"{name}/{key}": tensor
            for _, name, param in self._parameters()
            for key, tensor in self._tensors_of(param).items()
        }

    def _tensors_of(self, param: torch.Tensor) -> Tensors:
        """Itself and PyTorch's state. What other code keeps there is none of the kernel's."""
        state, slots = self._source.state.get(param, {}), ("step", *self._record.slots)
        tensors = {key: x for key, x in state.items() if key in slots and x is not None}
        if "step" in tensors:
            # Its type follows `torch.set_default_dtype`.
            tensors["step"] = torch.as_tensor(tensors["step"]).float()
        return {"param": param} | tensors

    def _start(self, override: str | None, has_closure: bool) -> None:
        self._pending, self._is_overridden = None, override is not None
        if not self._is_wanted:
            return
        if override:
            self._caveat(f"{override} overrides the step, and the trace holds all that it did")
        if override or not has_closure:
            self._begin(*self._settings(), self._inputs())

    def _after_closure(self) -> None:
        if not self._is_wanted:
            return
        if self._is_overridden and self._pending:
            # The weights stay as the call found them, in case the override has changed them since.
            self._pending[1].inputs = frozen(self._inputs())
        else:
            self._begin(*self._settings(), self._inputs())

    def _settings(self) -> tuple[Options, dict[str, float]]:
        record = self._record
        groups: list[dict[str, Any]] = []
        scalars: dict[str, float] = {}
        for index, group in enumerate(map(record.accepted, self._source.param_groups)):
            values = with_betas_apart(group)
            if key := record.initial_value:
                values[key] = self._source.defaults[key]
            scalars |= {f"{index}/{key}": float(values[key]) for key in record.scalars}
            flags = {key: bool(group[key]) for key in record.flags}
            groups.append(flags | limits.implementation(record, group) | {"params": {}})
        for name, value in scalars.items():
            if math.isnan(value):
                raise InputError(f"cannot record the hyperparameter {name}, which is NaN")
        for index, name, param in self._parameters():
            groups[index]["params"][name] = {"dtype": dtype_name(param), "layout": _layout(param)}
        return {"groups": groups}, scalars

    def _inputs(self) -> Tensors:
        if (device := self._only_device()).type != self._device.type:
            raise InputError(f"the parameters moved from {self._device.type} to {device.type}")
        operands: list[dict[str, Tensors]] = [{} for _ in self._source.param_groups]
        for index, name, param in self._parameters():
            if param.grad is not None:
                operands[index][name] = self._tensors_of(param) | {"grad": param.grad}
        for group, own in zip(self._source.param_groups, operands, strict=True):
            for text, is_unverified in limits.caveats(
                self._record, self._record.accepted(group), own
            ):
                self._caveat(text, unverified=is_unverified)
        stepped = {name: tensors for own in operands for name, tensors in own.items()}
        if shared := limits.sharing({name: x["param"] for name, x in stepped.items()}):
            self._caveat(shared)
        inputs = {f"{name}/grad": tensors["grad"] for name, tensors in stepped.items()}
        for name in LOSS_SCALING:
            if (value := getattr(self._source, name, None)) is not None:
                inputs[name] = value
        return inputs

    def _only_device(self) -> torch.device:
        devices = {param.device.type: param.device for _, _, param in self._parameters()}
        if not devices:
            refusals = (limits.refusal(name, param) for _, name, param in self._named())
            raise InputError(next(refusals, "the optimizer has no parameters"))
        if len(devices) > 1:
            raise InputError(f"the parameters must be on one kind of device, not {sorted(devices)}")
        return next(iter(devices.values()))

    def _named(self) -> Iterator[tuple[int, str, torch.Tensor]]:
        """Group, name and tensor. The name is the one given to the optimizer, or a number."""
        taken: set[str] = set()
        for index, group in enumerate(self._source.param_groups):
            for position, param in enumerate(group["params"]):
                name = group["param_names"][position] if "param_names" in group else str(len(taken))
                while name in taken:
                    name += "'"
                taken.add(name)
                yield index, name, param

    def _parameters(self) -> Iterator[tuple[int, str, torch.Tensor]]:
        """Those to record. One that cannot be is an error, unless it is frozen."""
        for index, name, param in self._named():
            if (refusal := limits.refusal(name, param)) is None:
                yield index, name, param
            elif param.requires_grad or param.grad is not None:
                raise InputError(refusal)

    def _end(self, results: Tensors | None = None) -> None:
        if self._pending and (radicand := self._record.radicand):
            inputs = self._pending[1].inputs
            for index, name, param in self._parameters():
                group = self._record.accepted(self._source.param_groups[index])
                state = self._source.state.get(param, {})
                has_stepped = f"{name}/grad" in inputs and state.keys() >= {
                    *self._record.slots_for(group)
                }
                # In f32 and f64, the last bit of the CPU's `torch.sqrt` depends on the processor.
                if has_stepped and not group.get("fused") and param.is_cpu and param.itemsize >= 4:
                    inputs[f"{name}/{ROOT_ERROR}"] = _root_errors(radicand(state, group))
        super()._end(results)


RECORDER = OptimizerRecorder


def _root_errors(radicand: torch.Tensor) -> torch.Tensor:
    """By how many ULP each root lies above the nearest one."""
    with np.errstate(invalid="ignore"):
        nearest = np.asarray(np.sqrt(radicand.detach().numpy()))
    theirs = bits_of(radicand.sqrt())
    errors = np.where(np.isnan(nearest), 0, theirs - nearest.view(theirs.dtype))
    return torch.tensor(errors.clip(-127, 127), dtype=torch.int8).contiguous()


def _layout(param: torch.Tensor) -> list[int] | None:
    """The kernels walk memory, whose order differs for `channels_last` and the like."""
    if param.is_contiguous():
        return None
    return sorted(range(param.ndim), key=lambda axis: -param.stride()[axis])
