"""A validation score that a hook follows."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from dpengine.errors import UsageError
from dpengine.training.state import State


def full_name(state: State, name: str) -> str:
    """Prefix a score's name with the first validation set's, unless it already names a set."""
    name = name.removeprefix("val/")
    sets = state.val_loader if isinstance(state.val_loader, Mapping) else ()
    if not sets or any(name.startswith(f"{each}/") for each in sets):
        return name
    return f"{next(iter(sets))}/{name}"


def score_of(state: State, name: str, hook: object) -> float | None:
    """The latest evaluation's score, or None if that was not the run's own validation."""
    if not state.is_validation:
        return None
    score = state.scores.get(full_name(state, name))
    if not isinstance(score, Real):
        raise UsageError(
            f"{type(hook).__name__} watches {name!r}, but validation reports no number of that "
            f"name. It reports {', '.join(state.scores) or 'nothing'}."
        )
    return float(score)


class Best:
    """The `lowest` or `highest` so far of the named score. By default, the lowest loss."""

    def __init__(self, lowest: str | None, highest: str | None, margin: float = 0) -> None:
        if lowest and highest:
            raise UsageError("Give lowest= or highest=, not both.")
        self.name = (lowest or highest or "loss").removeprefix("val/")
        self.value: float | None = None
        self._sign, self._margin = -1 if highest else 1, margin

    @property
    def rank(self) -> tuple[str, float]:
        """The name, and a number that is lower for a better score."""
        return self.name, math.inf if self.value is None else self._sign * self.value

    def is_beaten_by(self, score: float) -> bool:
        """Return whether `score` is a new best, and record it if it is."""
        is_better = self.value is None or self._sign * (self.value - score) > self._margin
        if is_beaten := is_better and math.isfinite(score):
            self.value = score
        return is_beaten

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.name, "best": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["best"] if state["score"] == self.name else None
