"""Schedulers that count epochs or watch a score."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from dpengine.errors import UsageError
from dpengine.hooks.score import score_of
from dpengine.training.optim.optimization import needs_a_score, schedules_any
from dpengine.training.state import State


class Schedule:
    """Steps a scheduler after each epoch; `ReduceLROnPlateau` after each validation, on `watch`."""

    def __init__(self, scheduler: LRScheduler, watch: str = "loss") -> None:
        self._scheduler, self._watch = scheduler, watch

    def on_fit_start(self, state: State) -> None:
        if not schedules_any(self._scheduler, state.optimizers):
            raise UsageError(
                f"{self._scheduler!r} is not a scheduler of the Engine's optimizer. Pass the "
                "optimizer that it was made for as optimizer=."
            )
        if self._scheduler in state.schedulers:
            raise UsageError("Give a scheduler to scheduler= or to Schedule, not to both.")

    def on_epoch_end(self, state: State) -> None:
        if not needs_a_score(self._scheduler):
            self._step(state)

    def on_evaluation(self, state: State) -> None:
        is_watching = needs_a_score(self._scheduler) and not state.ending
        if is_watching and (score := score_of(state, self._watch, self)) is not None:
            self._step(state, score)

    def _step(self, state: State, *score: Any) -> None:
        is_timms = hasattr(self._scheduler, "step_update")  # those are told the epoch
        self._scheduler.step(*[state.epoch] * is_timms, *score)

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state)
