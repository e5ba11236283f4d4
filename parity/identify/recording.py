"""Makes a trace from an optimizer or a reduction that is not PyTorch's."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

import refimpl
from parity import compare
from parity.errors import InputError
from parity.kernels.optimizers import OPTIMIZERS
from parity.kernels.optimizers.leaves import SLOTS
from parity.kernels.optimizers.stock import FIELDS
from parity.kernels.reductions.cases import REDUCTIONS
from parity.trace import format as fmt
from parity.trace.format import Options, Step
from parity.trace.writer import TraceWriter
from refimpl.arith import Double
from refimpl.arith.casts import FLOATS
from refimpl.reductions._engine.problem import Axis, checked_axes

LARGEST_BYTES = 1 << 30

_OPTIMIZERS = {name: x for name, x in OPTIMIZERS.items() if x.formulas}
_SCALARS = {x.argument(name): name for x in _OPTIMIZERS.values() for name in x.scalars}
_FLAGS = {flag for x in _OPTIMIZERS.values() for flag in x.flags}
_SLOT_OF = FIELDS | {slot: slot for x in _OPTIMIZERS.values() for slot in x.slots}

Arrays = dict[str, np.ndarray]


class Recorder:
    """Records any implementation of Adam, AdamW, SGD or Adagrad, from its inputs and results.

    Args:
        path: A new `.safetensors` file. It is written on `close`, or when a `with` block ends.
        kernel: What it is meant to be: `"adam"`, `"adamw"`, `"sgd"` or `"adagrad"`.
        params: The weights before the first step: an array, or a tree of them.
        count, state: For a run that is under way, the steps that it has taken and its state.
        mask: Which leaves have weight decay, as in `optax.adamw`.
        hyperparameters: As `refimpl`'s optimizer of that name takes them, so the defaults are
            PyTorch's. A schedule is called with each step's count.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        kernel: str,
        params: Any,
        *,
        count: int = 0,
        state: Any = None,
        mask: Any = None,
        **hyperparameters: Any,
    ) -> None:
        if kernel not in _OPTIMIZERS:
            raise InputError(f"kernel must be one of {', '.join(_OPTIMIZERS)}; got {kernel!r}")
        known = inspect.signature(getattr(refimpl, kernel)).parameters
        self._defaults = {
            name: known[name].default for name in known if name in (*_SCALARS, *_FLAGS)
        }
        self._path, self._kernel = _new_file(path), kernel
        self._first = self._count = count
        self._hyperparameters = self._defaults | self._checked(hyperparameters)
        self._structure: Any = jax.tree.structure(params)
        self._params = _named(params)
        if not self._params:
            raise InputError("params holds no array")
        mask = True if mask is None else mask(params) if callable(mask) else mask
        decays = dict(
            zip(self._params, jax.tree.leaves(jax.tree.broadcast(mask, params)), strict=True)
        )
        self._groups = {
            flag: names
            for flag in (True, False)
            if (names := [n for n in decays if decays[n] == flag])
        }
        self._before = self._outputs(params, state if count else None)
        self._before |= self._counters(count) if count else {}
        is_stateless = not _OPTIMIZERS[kernel].slots_for(self._hyperparameters)
        if count < 0 or (count and state is None and not is_stateless):
            raise InputError("count must be 0, or the steps so far with the state after them")
        self._steps: list[Step[np.ndarray]] = []
        self._bytes, self._is_open = 0, True

    def add(self, grads: Any, params: Any, state: Any = None, **hyperparameters: float) -> None:
        """One step: its gradients, and the weights after it.

        Args:
            state: Optax's or refimpl's, or a dict of trees under Optax's or PyTorch's names,
                such as `{"exp_avg": m, "exp_avg_sq": v}`. It tells more variants apart.
            hyperparameters: Their values at this step, if they change.
        """
        if not self._is_open:
            raise InputError(f"{self._path} is closed")
        if flags := hyperparameters.keys() & _FLAGS:
            raise InputError(f"{min(flags)} cannot change from step to step")
        values = self._hyperparameters | self._checked(hyperparameters)
        now = {
            _SCALARS[name]: _double(x(self._count) if callable(x) else x)
            for name, x in values.items()
            if name in _SCALARS
        }
        scalars = {
            f"{index}/{name}": x
            for index, decays in enumerate(self._groups)
            for name, x in (now if decays else now | {"weight_decay": 0.0}).items()
        }
        inputs, after = self._like_params("grad", grads), self._outputs(params, state)
        before = {} if self._steps else self._start(after)
        if self._first:
            after |= self._counters(self._count + 1)
        expected = self._steps[0].after if self._steps else after | before
        if odd := expected.keys() ^ after.keys():
            raise InputError(f"give the same state at every step: {min(odd)} comes and goes")
        self._bytes += sum(x.nbytes for x in (*inputs.values(), *after.values()))
        _require_small(self._bytes)
        self._steps.append(Step(self._count, scalars, inputs, before, {}, after))
        self._count += 1

    def close(self) -> None:
        """Write the trace."""
        if not self._is_open:
            return
        if not self._steps:
            raise InputError(f"{self._path}: nothing to write, since no step was added")
        group = {flag: bool(x) for flag, x in self._hyperparameters.items() if flag in _FLAGS}
        if "amsgrad" in group:
            group["decoupled_weight_decay"] = self._kernel == "adamw"
        params = {name: {"dtype": x.dtype.name, "layout": None} for name, x in self._params.items()}
        groups = [
            group | {"params": {n: params[n] for n in names}} for names in self._groups.values()
        ]
        _write(self._path, self._kernel, {"groups": groups}, self._steps)
        self._is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None or self._steps:
            self.close()

    def _checked(self, hyperparameters: dict[str, Any]) -> dict[str, Any]:
        if unknown := hyperparameters.keys() - self._defaults.keys():
            known = ", ".join(self._defaults)
            raise InputError(f"{self._kernel} has no {min(unknown)}; it takes {known}")
        return hyperparameters

    def _start(self, after: Arrays) -> Arrays:
        """Fresh averages are zero, but their dtype may be their own."""
        averages = (name for name in after if name.rpartition("/")[2] in OPTIMIZERS["adam"].slots)
        return {name: np.zeros_like(after[name]) for name in averages} | self._before

    def _counters(self, count: int) -> Arrays:
        """For a run that was under way. PyTorch's SGD has none."""
        names = self._params if _OPTIMIZERS[self._kernel].counts_steps else []
        return {f"{name}/step": np.array(count, np.float32) for name in names}

    def _outputs(self, params: Any, state: Any) -> Arrays:
        outputs, slots = self._like_params("param", params), _slots(state)
        if state is not None and not slots and _OPTIMIZERS[self._kernel].counts_steps:
            raise InputError(f"state has none of the fields {', '.join(_SLOT_OF)}")
        for slot, tree in slots.items():
            outputs |= self._like_params(slot, tree)
        return outputs

    def _like_params(self, slot: str, tree: Any) -> Arrays:
        if (structure := jax.tree.structure(tree)) != self._structure:
            raise InputError(f"{slot} is a {structure}, but params is a {self._structure}")
        arrays = _named(tree)
        for name, x in arrays.items():
            param = self._params[name]
            if x.shape != param.shape or (slot not in SLOTS and x.dtype != param.dtype):
                raise InputError(
                    f"{name}/{slot} is {x.dtype}{list(x.shape)}, "
                    f"but the parameter is {param.dtype}{list(param.shape)}"
                )
        return {f"{name}/{slot}": x for name, x in arrays.items()}


def record_reduction(
    path: str | os.PathLike[str],
    kernel: str,
    x: ArrayLike,
    result: ArrayLike,
    axis: Axis = None,
    **options: float,
) -> None:
    """Record that some implementation reduced `x` to `result`, which has the dtype of `x`.

    Args:
        kernel: `"sum"`, `"mean"`, `"var"`, `"std"` or `"norm"`.
        options: `correction` or `ord`, as in `refimpl.reductions`. NumPy's `correction` is 0.
    """
    if kernel not in REDUCTIONS:
        raise InputError(f"kernel must be one of {', '.join(REDUCTIONS)}; got {kernel!r}")
    if unknown := options.keys() - REDUCTIONS[kernel].keys():
        raise InputError(f"{kernel} has no {min(unknown)}")
    target, x, result = _new_file(path), _floats("x", x), _floats("result", result)
    axes = checked_axes(axis, x.ndim)
    shape = tuple(size for index, size in enumerate(x.shape) if index not in axes)
    if (result.shape, result.dtype) != (shape, x.dtype) or not x.size:
        raise InputError(
            f"result must be {x.dtype}{list(shape)}, and x not empty; "
            f"got {result.dtype}{list(result.shape)} from {list(x.shape)}"
        )
    _require_small(x.nbytes)
    # As text, since JSON has no infinity.
    call = {"shape": x.shape, "axes": axes} | {name: str(value) for name, value in options.items()}
    arguments = {"calls": [call], "cancelling": False}
    step = Step(0, {}, {"pattern": x.ravel()}, {}, {}, {"0/output": result})
    _write(target, kernel, {"dtype": x.dtype.name, "arguments": arguments}, [step])


def _slots(state: Any) -> dict[str, Any]:
    """The fields with known names, however deep in Optax's tuples."""
    fields = state._asdict() if hasattr(state, "_asdict") else state
    if not isinstance(fields, Mapping):
        fields = dict(enumerate(state)) if isinstance(state, tuple | list) else {}
    found: dict[str, Any] = {}
    for name, value in fields.items():
        new = {_SLOT_OF[name]: value} if name in _SLOT_OF and value is not None else _slots(value)
        if twice := found.keys() & new.keys():
            raise InputError(f"state has more than one {min(twice)}: pass the optimizer's own part")
        found |= new
    return found


def _named(tree: Any) -> Arrays:
    arrays: Arrays = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(keys, simple=True, separator=".") or "0"
        if name in arrays:
            raise InputError(f"two leaves are both named {name}")
        arrays[name] = _floats(name, leaf)
    return arrays


def _floats(name: str, x: Any) -> np.ndarray:
    """A copy, which later steps cannot change."""
    if isinstance(x, jax.core.Tracer):
        raise InputError(f"{name} is traced: record outside jit")
    array = np.array(x, order="C")
    if array.dtype not in FLOATS:
        raise InputError(f"{name} is {array.dtype}, not float64, float32, bfloat16 or float16")
    return array


def _double(value: Any) -> float:
    return float(np.asarray(value.words).view("<f8")[0] if isinstance(value, Double) else value)


def _new_file(path: str | os.PathLike[str]) -> Path:
    target = Path(path).absolute()
    if target.suffix != fmt.SUFFIX:
        raise InputError(f"{path}: the name must end in {fmt.SUFFIX}")
    if target.exists():
        raise InputError(f"{path} exists: record to another path, or delete it first")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _require_small(size: int) -> None:
    if size > LARGEST_BYTES:
        raise InputError("such a trace holds at most 1 GiB: record fewer steps or smaller arrays")


def _write(path: Path, kernel: str, options: Options, steps: list[Step[np.ndarray]]) -> None:
    """Every step has all its outputs in full. The trace is written whole, or not at all."""
    writer = TraceWriter(path, kernel, {})
    for step in steps:
        step.digests = {name: compare.digest(x) for name, x in step.after.items()}
        writer.append(options, step)
    if lost := writer.close():
        path.unlink(missing_ok=True)
        raise OSError(f"{path}: {lost}")
