"""The permute has no variants."""

from parity.errors import InputError
from parity.identify.trial import Recording, Trial


def search(recording: Recording) -> list[Trial]:
    path = recording.parts[0].path
    raise InputError(f"{path}: permute only moves values, so there is nothing to identify")
