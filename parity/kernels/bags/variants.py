"""The variants of `embedding_bag`: each device's kernel, and the CPU's with a stable sort."""

import functools

from parity.builds import CURRENT
from parity.identify.kernels import Kernel, trial_of
from parity.identify.trial import Recording, Trial
from parity.kernels.defect import with_changed


def search(recording: Recording) -> list[Trial]:
    kernels = []
    for match, order in [*((build.name, "torch") for build in CURRENT), ("cpu", "input")]:
        edit = functools.partial(with_changed, "arguments", {"gradient_order": order})
        kernels.append(Kernel("embedding_bag", {"gradient_order": order}, {"match": match}, edit))
    return [trial_of(recording, kernels)]
