"""Optimizations that can be switched off, and that switch themselves off if their check fails."""

import os

from dpengine.log import warn


class FastPath:
    """A faster way to the same result. Setting the variable `switch` to 0 turns it off."""

    def __init__(self, description: str, switch: str) -> None:
        self._description, self._switch = description, switch
        self._has_failed = False

    @property
    def is_on(self) -> bool:
        return not self._has_failed and os.environ.get(self._switch) != "0"

    def fail(self, reason: object) -> None:
        """Turn it off, with one warning."""
        if not self._has_failed:
            self._has_failed = True
            warn(
                f"{self._description} failed its check ({reason}). The run goes on without it, "
                f"and its results are not affected. Please report this. Set {self._switch}=0 to "
                "skip the attempt."
            )
