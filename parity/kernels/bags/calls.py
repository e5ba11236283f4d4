"""Calls a user's `embedding_bag`."""

import numpy as np

from parity.testing.calls import Kernel, Tensors, named_outputs
from parity.trace.format import Step
from parity.trace.reader import Part

_DEFAULTS = {
    **dict.fromkeys(("offsets", "per_sample_weights", "grad_out", "padding_idx", "max_norm")),
    **dict.fromkeys(("include_last_offset", "scale_grad_by_freq", "sparse"), False),
    "norm_type": 2.0,
}


def call(kernel: Kernel, part: Part, step: Step[np.ndarray], _: Tensors) -> Tensors:
    return named_outputs(kernel(**_DEFAULTS | part.options["arguments"] | step.inputs), "output")
