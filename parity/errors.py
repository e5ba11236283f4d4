"""The one kind of error that the commands report without a traceback."""


class InputError(ValueError):
    """Bad usage or input. The message names the cause; the exit status is 2."""
