"""Calls a user's reduction."""

import numpy as np

from parity.kernels.reductions.cases import REDUCTIONS, options_of, terms_of
from parity.testing.calls import Kernel, Tensors
from parity.trace.format import Step
from parity.trace.reader import Part


def call(kernel: Kernel, part: Part, step: Step[np.ndarray], _: Tensors) -> Tensors:
    arguments, new = part.options["arguments"], {}
    defaults = {name: float(x) for name, x in REDUCTIONS[part.kernel].items()}
    for index, each in enumerate(arguments["calls"]):
        x, options = terms_of(each, step.inputs["pattern"], arguments), defaults | options_of(each)
        order = {"threads": each.get("threads", 1), "tiling": each.get("tiling")}
        new[f"{index}/output"] = kernel(x=x, axes=tuple(each["axes"]), **options, **order)
    return new
