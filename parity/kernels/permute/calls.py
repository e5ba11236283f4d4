"""Calls a user's permute."""

import numpy as np

from parity.testing.calls import Kernel, Tensors, from_lists, in_lists, named_outputs
from parity.trace.format import Step
from parity.trace.reader import Part


def call(kernel: Kernel, part: Part, step: Step[np.ndarray], _: Tensors) -> Tensors:
    keywords = part.options["arguments"] | in_lists(step.inputs)
    return from_lists(named_outputs(kernel(**keywords), "output", is_list=True))
