"""A validation score that a hook follows."""

import math
from numbers import Real
from typing import Any

from dpengine.errors import UsageError
from dpengine.training.state import State


def score_of(state: State, name: str, hook: object) -> float:
    score = state.scores.get(name.removeprefix("val/"))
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
        """If so, it is the new best."""
        is_better = self.value is None or self._sign * (self.value - score) > self._margin
        if is_beaten := is_better and math.isfinite(score):
            self.value = score
        return is_beaten

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.name, "best": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["best"] if state["score"] == self.name else None
