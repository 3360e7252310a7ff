"""The base of hooks that act at an interval."""

from abc import ABC, abstractmethod

from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class Periodic(ABC):
    """Acts whenever `every` comes round, and at the end of `fit` unless it just has."""

    def __init__(self, every: str) -> None:
        self._trigger = Trigger(every)
        self._acted_at: object = None

    @abstractmethod
    def act(self, state: State) -> None: ...

    def moment(self, state: State) -> object:
        """Acting again is pointless until this changes."""
        return state.step

    def on_fit_start(self, state: State) -> None:
        self._trigger.start()
        self._acted_at = None

    def on_step_end(self, state: State) -> None:
        if self._trigger.after_step(state.step):
            self._act_once(state)

    def on_epoch_end(self, state: State) -> None:
        if self._trigger.after_epoch(state.epoch):
            self._act_once(state)

    def on_fit_end(self, state: State) -> None:
        self._act_once(state)

    def _act_once(self, state: State) -> None:
        if self._acted_at != (moment := self.moment(state)):
            self._acted_at = moment
            self.act(state)
            self._trigger.start()  # a slow act must not make the next one due at once
