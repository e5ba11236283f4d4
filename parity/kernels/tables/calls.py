"""Calls a user's lookup and step."""

import numpy as np

from parity.testing.calls import Kernel, Tensors, from_lists, in_lists, named_outputs
from parity.trace.format import Step
from parity.trace.reader import Part


def call(kernel: Kernel, part: Part, step: Step[np.ndarray], state: Tensors) -> Tensors:
    options = {key: x for key, x in part.options.items() if key not in ("tables", "dtype")}
    options |= options.pop("optimizer") | step.scalars
    options["iteration"] = int(options["iteration"])
    state = {key: x for key, x in state.items() if key not in ("output", "per_sample_grad")}
    absent = dict.fromkeys(("per_sample_weights", "batch_sizes"))
    new = named_outputs(kernel(**absent | options | in_lists(state) | step.inputs), "output")
    return state | from_lists(new)
