"""Evaluating during training."""

from tqdm import tqdm

from dpengine.hooks.periodic import Periodic
from dpengine.training.state import State
from dpengine.training.steps import Step


class Validation(Periodic):
    """Evaluates `fit`'s `val_loader` at an interval and at the end, by its own `step` if given."""

    def __init__(self, every: str = "1 epoch", step: Step | None = None) -> None:
        super().__init__(every)
        self._step = step

    def act(self, state: State) -> None:
        if state.val_loader is not None and not state.interrupted:
            # disable=None: only on a terminal
            with tqdm(state.val_loader, "validating", leave=False, delay=1, disable=None) as bar:
                state.evaluate(bar, self._step)
