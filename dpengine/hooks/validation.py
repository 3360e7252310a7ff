"""Evaluating during training."""

from typing import Any

from dpengine.training.state import State
from dpengine.training.step_functions import Step
from dpengine.training.trigger import Trigger


class Validation:
    """Evaluates `fit`'s `val_loader` at an interval and at the end, by its own `step` if given.

    With `gradients`, the step may differentiate the model, as a physics loss does.
    One that a signal or an error cuts short is made up for when the run resumes.
    """

    def __init__(
        self, every: str = "1 epoch", step: Step | None = None, *, gradients: bool = False
    ) -> None:
        self._trigger, self.step, self.gradients = Trigger(every), step, gradients
        self.steers = True
        """Whether other hooks follow its scores. Among several, the Engine picks the first."""
        self._is_owed = False
        self._last_step: int | None = None

    def on_fit_start(self, state: State) -> None:
        self._trigger.start()
        if state.step == 0:  # the hook may have served another run
            self._is_owed, self._last_step = False, None
        if self._is_owed:
            state.once_started.append(self._validate)

    def on_step_end(self, state: State) -> None:
        is_due = self._trigger.after_step(state.step)
        if self._trigger.is_timed:  # by each process's own clock
            is_due = state.world.any("timing validation", is_due)
        if is_due:
            self._validate(state)

    def on_epoch_end(self, state: State) -> None:
        if self._trigger.after_epoch(state.epoch):
            self._validate(state)

    def on_fit_end(self, state: State) -> None:
        if not state.interrupted:
            self._validate(state)

    def state_dict(self) -> dict[str, Any]:
        return {"is_owed": self._is_owed, "last_step": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_owed, self._last_step = state["is_owed"], state["last_step"]

    def _validate(self, state: State) -> None:
        if state.val_loader is None or self._last_step == state.step:
            return
        self._is_owed, earlier = not state.ending, state.scores
        try:
            state.validate(self.step, gradients=self.gradients, steers=self.steers)
        finally:
            if state.scores is not earlier:  # it counts even if a hook then failed
                self._is_owed, self._last_step = False, state.step
        self._trigger.start()  # a slow validation must not make the next one due at once
