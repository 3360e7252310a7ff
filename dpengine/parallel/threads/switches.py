"""torch's settings that hold for the whole process, such as the attention back ends.

A context manager that flips one in forward would flip it for the other replicas too, and threads
that leave such blocks out of order would leave it flipped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import call
from types import FrameType
from typing import Any

from dpengine import _torch_compat as compat

_GETTERS, _SETTERS = zip(*compat.process_wide_switches(), strict=True)

# The names of the functions that may flip a switch, and of those that reset a random generator.
_FLIPS = ("__enter__", "set_", "_set_", "enter_")
_RESETS = frozenset({"set_state", "setstate", "set_rng_state", "manual_seed", "seed"})


def read() -> list[Any]:
    return list(map(call, _GETTERS))


def restore(values: list[Any]) -> None:
    for get, set_, value in zip(_GETTERS, _SETTERS, values, strict=True):
        if get() != value:
            set_(value)


@contextmanager
def observed(
    after_flip: Callable[[], object], before_reset: Callable[[], object]
) -> Iterator[None]:
    """Call back whenever this thread may have flipped a switch, or is about to reset a generator.

    Both are undone before forward ends, so only Python's profiling hook can see them. That slows
    Python down, and is left out if a profiler is using it.
    """

    def observe(frame: FrameType, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event[1] == "_" else frame.f_code.co_name
        if event.endswith("call"):
            if name in _RESETS:
                before_reset()
        elif name.startswith(_FLIPS):
            after_flip()

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(observe)
    try:
        yield
    finally:
        if sys.getprofile() is observe:
            sys.setprofile(None)
