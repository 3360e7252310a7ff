"""Evaluating during training."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from dpengine.training.data.loaders import own_generators_kept
from dpengine.training.signals import CutShort, workers_may_be_signalled
from dpengine.training.state import State, backstage
from dpengine.training.step_functions import Step
from dpengine.training.trigger import Trigger


class Validation:
    """Evaluates `fit`'s `val_loader` at an interval and at the end, by its own `step` if given.

    One that a signal cuts short is made up for when the run resumes.
    """

    def __init__(self, every: str = "1 epoch", step: Step | None = None) -> None:
        self._trigger, self.step = Trigger(every), step
        self._is_owed = False
        self._last_step: int | None = None

    def on_fit_start(self, state: State) -> None:
        self._trigger.start()
        if state.step == 0:  # the hook may have served another run
            self._is_owed, self._last_step = False, None
        if self._is_owed:
            backstage(state).once_started.append(self._validate)

    def on_step_end(self, state: State) -> None:
        is_due = self._trigger.after_step(state.step)
        if self._trigger.is_timed:  # by each process's own clock
            is_due = backstage(state).world.any("timing validation", is_due)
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
        loader = backstage(state).run.runner.deal(state.val_loader)
        # disable=None: only on a terminal
        bar = tqdm(loader, "validating", leave=False, delay=1, disable=not state.is_main or None)
        with bar, own_generators_kept(state.val_loader):  # the training loader may share one
            try:
                state.evaluate(_until_interrupted(bar, state), self.step)
                self._is_owed, self._last_step = False, state.step
            except CutShort:
                self._is_owed = not state.ending
        self._trigger.start()  # a slow validation must not make the next one due at once


def _until_interrupted(batches: Iterable[Any], state: State) -> Iterator[Any]:
    with workers_may_be_signalled(backstage(state).world):
        for batch in () if state.interrupted else batches:
            if state.interrupted:
                break
            yield batch
    if state.interrupted:
        raise CutShort
