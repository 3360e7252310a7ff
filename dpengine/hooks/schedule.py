"""Schedulers that count epochs or watch a score."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from dpengine.errors import UsageError
from dpengine.hooks.score import score_of
from dpengine.training.optim.optimization import needs_a_score, schedules_any
from dpengine.training.state import State


class Schedule:
    """Steps a learning-rate scheduler after each epoch, or after each validation.

    The Engine's own `scheduler=` is stepped after each update, so use this hook for a scheduler
    that counts epochs. `ReduceLROnPlateau` is stepped after each validation, apart from the extra
    one at the end of a `fit`. The scheduler's state is saved with the run.

    Args:
        scheduler: A scheduler of one of the Engine's optimizers.
        watch: The name of the validation score that `ReduceLROnPlateau` is given.

    Raises:
        UsageError: During `fit`: the scheduler belongs to another optimizer, it was also given as
            `scheduler=`, or validation reports no score named `watch`.

    Example:
        ```python
        import torch
        import dpengine as dp

        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        halving = dp.hooks.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        engine = dp.Engine(model, loss=torch.nn.MSELoss(), optimizer=optimizer, hooks=[halving])
        engine.fit([(torch.randn(4, 8), torch.randn(4, 1))] * 3, epochs=2)
        assert optimizer.param_groups[0]["lr"] == 0.025
        ```
    """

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
