"""The variants of clipping: each device's."""

from parity.builds import CURRENT
from parity.identify.kernels import Kernel, trial_of
from parity.identify.trial import Recording, Trial


def search(recording: Recording) -> list[Trial]:
    kernels = (Kernel("clip_grad_norm", {}, {"match": build.name}) for build in CURRENT)
    return [trial_of(recording, kernels)]
