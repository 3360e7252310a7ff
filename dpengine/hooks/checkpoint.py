"""Saving the last and the best state of a run."""

import math
from numbers import Real
from typing import Any

from dpengine.errors import UsageError
from dpengine.hooks.periodic import Periodic
from dpengine.training.checkpoint import path_in
from dpengine.training.state import State


class Checkpoint(Periodic):
    """Saves "last" at an interval and at the end, and "best" when a validation score improves.

    Best is the `lowest` or the `highest` of the named score; by default, the lowest loss.
    """

    def __init__(
        self, every: str = "1 epoch", *, lowest: str | None = None, highest: str | None = None
    ) -> None:
        if lowest and highest:
            raise UsageError("Checkpoint takes lowest= or highest=, not both.")
        super().__init__(every)
        self._required = bool(lowest or highest)
        self._score = (lowest or highest or "loss").removeprefix("val/")
        self._sign = -1 if highest else 1
        self._best: float | None = None
        self._evaluations = 0

    def on_fit_start(self, state: State) -> None:
        super().on_fit_start(state)
        if state.step == 0:  # the hook may have served another run
            self._best = None

    def moment(self, state: State) -> object:
        return state.step, state.epoch, self._evaluations

    def act(self, state: State) -> None:
        if state.run_dir:
            state.save(path_in(state.run_dir, "last"))

    def on_evaluation(self, state: State) -> None:
        self._evaluations += 1
        score = state.scores.get(self._score)
        if not isinstance(score, Real):
            if self._required:
                self.act(state)  # a misspelt name must not cost the training so far
                raise UsageError(
                    f"Checkpoint watches {self._score!r}, but validation reports no number of "
                    f"that name. It reports {', '.join(state.scores) or 'nothing'}."
                )
        elif math.isfinite(score) and self._improves(float(score)):
            self._best = float(score)
            if state.run_dir:
                state.save(path_in(state.run_dir, "best"))

    def state_dict(self) -> dict[str, Any]:
        return {"score": self._score, "best": self._best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"] if state["score"] == self._score else None

    def _improves(self, score: float) -> bool:
        return self._best is None or self._sign * score < self._sign * self._best
