"""dpengine's own exceptions and warnings."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """An argument, a batch or a file is wrong. The message names the cause and the fix.

    It is a `ValueError`. Where torch's `DataParallel` or its functions raise a `RuntimeError` or
    an `AssertionError` for the same mistake, it is also of that type.
    """


class RuntimeUsageError(UsageError, RuntimeError):
    """A `UsageError` in a place where torch raises a `RuntimeError`."""


class AssertionUsageError(UsageError, AssertionError):
    """A `UsageError` in a place where torch raises an `AssertionError`."""


@contextmanager
def raising_as(kind: type[UsageError]) -> Iterator[None]:
    """Inside, a plain `UsageError` becomes one of this kind."""
    try:
        yield
    except UsageError as error:
        if type(error) is not UsageError:
            raise
        raise kind(*error.args).with_traceback(error.__traceback__) from error.__cause__


class InexactWarning(UserWarning):
    """The run continues, but its result may differ from that on one device.

    It is a `UserWarning`, and its message says what to do. To make it an error, call
    `warnings.simplefilter("error", dp.InexactWarning)`.
    """


class ProcessError(RuntimeError):
    """Another process of a torchrun job has failed, has died or does not answer.

    It is a `RuntimeError`. If the other process raised an exception, the message holds its text.
    """


class Abort(KeyboardInterrupt):
    """A second Ctrl-C: wait for nothing."""


def require_positive(name: str, value: object) -> None:
    """Refuse anything but None or a whole number above zero."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise UsageError(f"{name} must be a whole number above zero, not {value!r}.")
