"""The momentum buffer that torch 2.13's fused SGD leaves in bf16 and fp16.

In its vector blocks, `sgd_math` in aten/src/ATen/native/cpu/FusedSGDKernel.cpp loads the buffer's
halves as if they were f32, and rounds its scalars to half precision. Each load of 8 floats thus
covers 16 elements: a block's last lanes read the next block, or past the buffer's end.
"""

from typing import Any

import numpy as np

from parity import compare
from parity.host import Host
from parity.kernels.defect import Partial
from parity.replay import Tensors
from parity.trace.format import Step
from parity.trace.reader import Part

_BLOCK, _LANES = 16, 8
# Threads share out a tensor in cache lines of so many halves.
_LINE = 32
_SINGLE = Host(np.dtype(np.float32), keep_subnormals=True)


def misread_momentum(
    part: Part, index: int, name: str, tensors: Tensors, step: Step[np.ndarray], right: Any
) -> np.ndarray | Partial:
    """The buffer of parameter `name` after the step. `right` is the one that refimpl computes."""
    group, key = part.options["groups"][index], f"{name}/momentum_buffer"
    new, old = np.asarray(right), tensors.get(key)
    layout = group["params"][name]["layout"] or range(new.ndim)
    hyper = {x: step.scalars[f"{index}/{x}"] for x in ("weight_decay", "momentum", "dampening")}

    def flat(x: Any) -> np.ndarray:
        return np.asarray(x).transpose(layout).flatten()

    def shaped(x: np.ndarray) -> np.ndarray:
        return x.reshape([new.shape[axis] for axis in layout]).transpose(np.argsort(layout))

    values, unknown = flat(new), np.zeros(new.size, bool)
    if isinstance(old, Partial) and not old.is_recorded:
        unknown = flat(old.unknown)
    is_skipped = np.any(step.inputs.get("found_inf", False))
    if f"{name}/grad" in step.inputs and hyper["momentum"] and not is_skipped:
        is_first = old is None or tensors.get(f"{name}/step") == 0
        blocks = slice(new.size - new.size % _BLOCK)
        param, grad = flat(tensors[f"{name}/param"]), flat(step.inputs[f"{name}/grad"])
        scale = np.float32(np.ravel(step.inputs.get("grad_scale", 1))[0])
        with np.errstate(all="ignore"):
            g = _SINGLE.load(grad) / (-scale if group["maximize"] else scale)
            values[blocks] = _formula(param, g, None if is_first else flat(old), hyper)[blocks]
        if not is_first:
            unknown[blocks] = _reads_garbage(unknown, part.provenance.get("threads"))[blocks]

    return _as_far_as_known(shaped(values), shaped(unknown), step.digests[key], step.after.get(key))


def _as_far_as_known(
    guess: np.ndarray, unknown: np.ndarray, digest: int, recorded: np.ndarray | None
) -> np.ndarray | Partial:
    """The guess is that memory past the end holds zeros, and that no thread was ahead."""
    is_right = compare.digest(guess) == digest
    if not (is_right or unknown.any()):
        return guess
    unknown = unknown & (not is_right)
    # A digest hides a NaN's own bits, which the next step reads as part of a number.
    nans = compare.is_nan(guess)
    if recorded is None:
        unknown = unknown | nans
    else:
        guess = np.where(unknown | (nans & compare.is_nan(recorded)), recorded, guess)
    return Partial(guess, unknown, recorded is not None) if unknown.any() else guess


def _formula(
    param: np.ndarray, g: np.ndarray, buffer: np.ndarray | None, hyper: dict[str, float]
) -> np.ndarray:
    ar = _SINGLE
    decay, momentum, undamped = (
        ar.load(ar.store(ar.load(x), param.dtype))
        for x in (hyper["weight_decay"], hyper["momentum"], 1 - hyper["dampening"])
    )
    if hyper["weight_decay"]:
        g = ar.fma(ar.load(param), decay, g)
    if buffer is not None:
        floats = _padded(buffer, 0).view(np.float32)
        g = ar.fma(g, undamped, ar.mul(floats[_first_read(buffer.size) // 2], momentum))
    return ar.store(g, param.dtype)


def _reads_garbage(unknown: np.ndarray, threads: int | None) -> np.ndarray:
    """The elements that read an unknown one, past the end, or one that another thread writes."""
    first, garbage = _first_read(unknown.size), _padded(unknown, True)
    lines = -(-unknown.size // _LINE)
    share = _LINE * (max(1, -(-lines // threads)) if threads else 1)
    is_racing = first // share != np.arange(unknown.size) // share
    return garbage[first] | garbage[first + 1] | is_racing


def _first_read(size: int) -> np.ndarray:
    """For each element, the first of the two halves that it reads."""
    index = np.arange(size)
    return index + index % _LANES


def _padded(x: np.ndarray, value: Any) -> np.ndarray:
    return np.concatenate([x, np.full(_BLOCK + x.size % 2, value, x.dtype)])
