"""The errors that losscheck raises on purpose."""


class UsageError(ValueError):
    """Bad usage or input. The message names the cause; the command line exits with 2."""


class SubjectError(Exception):
    """The subject crashed or broke its contract. The message names the call and the input."""
