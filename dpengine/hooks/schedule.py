"""Schedulers that count epochs or watch a score."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from dpengine.errors import UsageError
from dpengine.hooks.score import score_of
from dpengine.training.state import State


class Schedule:
    """Steps a scheduler after each epoch; `ReduceLROnPlateau` after each validation, on `watch`."""

    def __init__(self, scheduler: LRScheduler, watch: str = "loss") -> None:
        self._scheduler, self._watch = scheduler, watch

    def on_fit_start(self, state: State) -> None:
        if getattr(self._scheduler, "optimizer", None) not in state.optimizers:
            raise UsageError(
                f"{self._scheduler!r} is not a scheduler of the Engine's optimizer. Pass the "
                "optimizer that it was made for as optimizer=."
            )
        if self._scheduler in state.schedulers:
            raise UsageError("Give a scheduler to scheduler= or to Schedule, not to both.")

    def on_epoch_end(self, state: State) -> None:
        if hasattr(self._scheduler, "step_update"):  # timm's style
            self._scheduler.step(state.epoch)
        elif not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()

    def on_evaluation(self, state: State) -> None:
        is_watching = isinstance(self._scheduler, ReduceLROnPlateau) and not state.ending
        if is_watching and (score := score_of(state, self._watch, self)) is not None:
            self._scheduler.step(score)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state)
