"""Emptying the GPUs' memory caches."""

from dpengine.parallel.device import memory
from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class ReleaseCache:
    """Gives cached GPU memory back at an interval. Batches of varying size fragment it."""

    def __init__(self, every: str = "100 steps") -> None:
        self._trigger = Trigger(every)

    def on_step_end(self, state: State) -> None:
        if self._trigger.after_step(state.step):
            memory.release(state.devices)

    def on_epoch_end(self, state: State) -> None:
        if self._trigger.after_epoch(state.epoch):
            memory.release(state.devices)
