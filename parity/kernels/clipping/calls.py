"""Calls a user's clipping."""

import numpy as np

from parity.kernels.clipping import gradients_of
from parity.testing.calls import Kernel, Tensors, named_outputs
from parity.trace.format import Step
from parity.trace.reader import Part


def call(kernel: Kernel, part: Part, step: Step[np.ndarray], _: Tensors) -> Tensors:
    arguments, pattern = part.options["arguments"], step.inputs["pattern"]
    grads = gradients_of(pattern, arguments)
    limits = {name: float(arguments[name]) for name in ("max_norm", "norm_type")}
    new = named_outputs(kernel(grads=grads, **limits), "grads", is_list=True)
    if "grads" in new:
        new["clipped"] = np.concatenate([np.ravel(grad) for grad in new.pop("grads")])
    return new
