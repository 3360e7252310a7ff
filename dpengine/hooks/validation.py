"""Evaluating during training."""

from typing import Any

from dpengine.training.state import State
from dpengine.training.step_functions import Step
from dpengine.training.trigger import Trigger


class Validation:
    """Evaluates the `val_loader` of `fit` at an interval, and when `fit` ends.

    It is a default hook, even with `default_hooks=False`. If a signal or an error cuts a validation
    short, it is made again when the run resumes. With several of these hooks, early stopping and
    the best checkpoint follow the first.

    Args:
        every: The interval, such as "1 epoch" or "500 steps".
        step: The step function for evaluation, which `engine.evaluate` also uses. The default is
            the one that is used for training. An Engine with `updates=` has no default.
        gradients: Let the step function compute gradients, as a physics-informed loss does.

    Raises:
        UsageError: `every` is not an interval.

    Example:
        ```python
        import torch
        import dpengine as dp

        def score(model, batch):
            x, y = batch
            return {"loss": dp.counted(torch.nn.L1Loss(), model(x), y)}

        batches = [(torch.randn(4, 8), torch.randn(4, 1))] * 4
        validation = dp.hooks.Validation("2 steps", step=score)
        engine = dp.Engine(torch.nn.Linear(8, 1), loss=torch.nn.MSELoss(), hooks=[validation])
        assert engine.fit(batches, val_loader=batches).steps("val/loss") == [2, 4]
        ```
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
