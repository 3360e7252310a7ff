"""Stopping when validation no longer improves."""

from typing import Any

from dpengine.errors import require_positive
from dpengine.hooks.score import Best, score_of
from dpengine.log import logger, plural
from dpengine.training.state import State


class EarlyStopping:
    """Stops after `patience` validations in a row that don't beat the best by over `margin`.

    Best is the `lowest` or the `highest` of the named score; by default, the lowest loss.
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        lowest: str | None = None,
        highest: str | None = None,
        margin: float = 0,
    ) -> None:
        require_positive("patience", patience)
        self._patience, self._best = patience, Best(lowest, highest, margin)
        self._misses = 0

    def on_fit_start(self, state: State) -> None:
        if state.step == 0:  # the hook may have served another run
            self._best.value, self._misses = None, 0
        self._stop_if_out_of_patience(state)

    def on_evaluation(self, state: State) -> None:
        if not state.ending and (score := score_of(state, self._best.name, self)) is not None:
            improved = self._best.is_beaten_by(score)
            self._misses = 0 if improved else self._misses + 1
            self._stop_if_out_of_patience(state)

    def state_dict(self) -> dict[str, Any]:
        return {**self._best.state_dict(), "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best.load_state_dict(state)
        self._misses = state["misses"] if state["score"] == self._best.name else 0

    def _stop_if_out_of_patience(self, state: State) -> None:
        if self._misses >= self._patience:
            logger.info(
                f"Stopping: {self._best.name} stalled for {plural(self._misses, 'validation')}"
            )
            state.stop()
