"""Stopping when validation no longer improves."""

from typing import Any

from dpengine.errors import require_positive
from dpengine.hooks.score import Best, score_of
from dpengine.log import logger, plural
from dpengine.training.state import State


class EarlyStopping:
    """Stops the run when a validation score no longer improves.

    It ignores the extra validation at the end of a `fit`. So a run that is made in several calls
    stops at the same step as a run that is made in one.

    Args:
        patience: Stop after this many validations in a row without an improvement.
        lowest: The name of a score that should be low. The default is "loss".
        highest: The name of a score that should be high, such as "accuracy".
        margin: A score is an improvement only if it beats the best one by more than this.

    Raises:
        UsageError: `patience` is below 1, or both `lowest` and `highest` are given. During `fit`:
            validation reports no score of that name.

    Example:
        ```python
        import torch
        import dpengine as dp

        batches = [(torch.randn(4, 8), torch.randn(4, 1))]
        stopping = dp.hooks.EarlyStopping(patience=2, margin=0.5)
        engine = dp.Engine(torch.nn.Linear(8, 1), loss=torch.nn.MSELoss(), hooks=[stopping])
        history = engine.fit(batches, val_loader=batches, epochs=100)
        assert len(history["val/loss"]) < 100
        ```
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
