"""Records a `torch.optim` optimizer."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from parity.errors import InputError
from parity.oracles import optimizer_limits as limits
from parity.oracles.recorder import Recorder, Tensors, device_provenance
from parity.oracles.roots import root_errors
from parity.oracles.step_calls import StepCalls, refuse_compiled
from parity.trace.format import Options
from parity.trace.writer import dtype_name, frozen

# AdamW derives from Adam, so it comes first.
_KERNELS = {
    torch.optim.AdamW: "adamw",
    torch.optim.Adam: "adam",
    torch.optim.SGD: "sgd",
    torch.optim.Adagrad: "adagrad",
}
_FLAGS = ("amsgrad", "maximize", "nesterov", "decoupled_weight_decay")
_SLOTS = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")
# Schedulers leave keys of their own in a group, so each kernel names what it reads.
_READS = {
    "adam": ("eps", "amsgrad", "decoupled_weight_decay"),
    "adamw": ("eps", "amsgrad", "decoupled_weight_decay"),
    "sgd": ("momentum", "dampening", "nesterov"),
    "adagrad": ("eps", "lr_decay"),
}


class OptimizerRecorder(Recorder):
    """A step is a call of `optimizer.step`."""

    def _identify(self) -> tuple[str, dict[str, Any]]:
        kernels = [name for kind, name in _KERNELS.items() if isinstance(self._source, kind)]
        if not kernels:
            raise InputError(
                f"cannot record {type(self._source).__name__}: refimpl has PyTorch's "
                "Adam, AdamW, SGD and Adagrad"
            )
        self._kernel = kernels[0]
        refuse_compiled(self._source)
        self._device = self._only_device()
        self._settings()
        return self._kernel, device_provenance(self._device)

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
        state = self._source.state.get(param, {})
        tensors = {key: x for key, x in state.items() if key in _SLOTS and x is not None}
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
        reads = ("lr", "weight_decay", "maximize", *_READS[self._kernel])
        groups: list[dict[str, Any]] = []
        scalars: dict[str, float] = {}
        for index, group in enumerate(self._source.param_groups):
            values = {key: group[key] for key in limits.SCALARS if key in reads}
            if "amsgrad" in reads:
                values["beta1"], values["beta2"] = group["betas"]
            if self._kernel == "adagrad":
                key = "initial_accumulator_value"
                values[key] = self._source.defaults[key]
            scalars |= {f"{index}/{key}": float(value) for key, value in values.items()}
            flags = {key: bool(group[key]) for key in _FLAGS if key in reads}
            groups.append(flags | limits.implementation(group) | {"params": {}})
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
            for text, is_unverified in limits.caveats(group, own):
                self._caveat(text, unverified=is_unverified)
        stepped = {name: tensors for own in operands for name, tensors in own.items()}
        if shared := limits.sharing({name: x["param"] for name, x in stepped.items()}):
            self._caveat(shared)
        inputs = {f"{name}/grad": tensors["grad"] for name, tensors in stepped.items()}
        for name in ("grad_scale", "found_inf"):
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
        if self._pending:
            inputs = self._pending[1].inputs
            for index, name, param in self._parameters():
                group = self._source.param_groups[index]
                if f"{name}/grad" in inputs and not group.get("fused"):
                    state = self._source.state.get(param, {})
                    if (errors := root_errors(state, bool(group.get("amsgrad")))) is not None:
                        inputs[f"{name}/root_error"] = errors
        super()._end(results)


def _layout(param: torch.Tensor) -> list[int] | None:
    """The kernels walk memory, whose order differs for `channels_last` and the like."""
    if param.is_contiguous():
        return None
    return sorted(range(param.ndim), key=lambda axis: -param.stride()[axis])
