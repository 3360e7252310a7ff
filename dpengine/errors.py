"""dpengine's own exceptions and warnings."""


class UsageError(ValueError):
    """An argument, a batch or a file is wrong. The message names the cause and the fix."""


class InexactWarning(UserWarning):
    """The run goes on, but not quite as it would on one device. The message says what to do."""


class ProcessError(RuntimeError):
    """Another process of the job has failed, died or fallen silent."""


class Abort(KeyboardInterrupt):
    """A second Ctrl-C: wait for nothing."""


def require_positive(name: str, value: object) -> None:
    """Refuse anything but None or a whole number above zero."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise UsageError(f"{name} must be a whole number above zero, not {value!r}.")
