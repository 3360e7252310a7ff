"""Noticing, by the lines that they come from, calls that were joined but don't belong together."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from traceback import walk_stack

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError

SAME_CALLS = (
    "Every replica must make the same calls of dp.all_gather and dp.all_sum, in the same order. "
    "Keep the calls out of branches: a replica with nothing to add passes no rows, or zeros."
)

_NOT_THE_USERS = ("dpengine.parallel.", *compat.COMPILER_PACKAGES)


def call_site() -> str:
    """The innermost line on this thread's stack that is the user's own."""
    lines = (
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in walk_stack(sys._getframe())
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS)
    )
    return next(lines, "an unknown line")


class CallSites:
    """Calls from different lines may join, as those in the two arms of an `if` do.

    But a replica that then calls from the other line too has skipped a call, or changed the order.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._joined_with: dict[int, dict[str, str]] = defaultdict(dict)
        """For each replica, the lines that it met from another line, each with that own line."""
        self._attendance: dict[str, int] = {}

    def check_call(self, replica: int, site: str) -> None:
        if own := self._joined_with[replica].get(site):
            raise UsageError(
                f"This replica's call at {own} was joined with another's at {site}, which it "
                f"reaches only now. {SAME_CALLS}"
            )

    def note_collective(self, own: Mapping[int, str], everyones: Sequence[str]) -> None:
        """Take the line of each replica in this process, and those of all processes' replicas."""
        sites = set(everyones)
        for replica, site in own.items():
            self._joined_with[replica].update(dict.fromkeys(sites - {site}, site))
        for site in sites:
            if len(everyones) < self._attendance.setdefault(site, len(everyones)):
                self._warn(f"Replicas call {site} different numbers of times. {SAME_CALLS}")
