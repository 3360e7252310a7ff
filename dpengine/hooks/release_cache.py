"""Emptying the GPUs' memory caches."""

from dpengine.parallel.device import memory
from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class ReleaseCache:
    """Empties PyTorch's cache of GPU memory at an interval.

    Use it when batches of varying size fragment that memory.

    Args:
        every: The interval, such as "100 steps".

    Raises:
        UsageError: `every` is not an interval.
    """

    def __init__(self, every: str = "100 steps") -> None:
        self._trigger = Trigger(every)

    def on_step_end(self, state: State) -> None:
        if self._trigger.after_step(state.step):
            memory.release(state.devices)

    def on_epoch_end(self, state: State) -> None:
        if self._trigger.after_epoch(state.epoch):
            memory.release(state.devices)
