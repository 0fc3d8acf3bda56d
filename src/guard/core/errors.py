"""Failures that a user can act on. The command line prints each as one line, with no traceback."""


class GuardError(Exception):
    """Something could not be done. The message says what, and what to do about it."""

    exit_code = 1


class UsageError(GuardError):
    """An argument or a setting is wrong."""

    exit_code = 2


class ResourceLimitError(GuardError):
    """The machine is already at a limit."""

    exit_code = 124


class StartError(GuardError):
    """The command could not be started. 126 and 127 mean what they do in a shell."""

    def __init__(self, message: str, exit_code: int = 125) -> None:
        super().__init__(message)
        self.exit_code = exit_code
