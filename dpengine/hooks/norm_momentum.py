"""A schedule for BatchNorm's momentum."""

from collections.abc import Callable

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.training.state import State


class BatchNormMomentum:
    """Sets the momentum of every BatchNorm layer for each epoch.

    Args:
        schedule: A function from the epoch, counted from 0, to the momentum. An example is `lambda
            epoch: max(0.01, 0.5 ** (epoch + 1))`.

    Raises:
        UsageError: `schedule` is not a function, or returns a value outside 0 to 1.
    """

    def __init__(self, schedule: Callable[[int], float]) -> None:
        if not callable(schedule):
            raise UsageError(f"Pass a function such as lambda epoch: 0.5**epoch, not {schedule!r}.")
        self._schedule = schedule

    def on_fit_start(self, state: State) -> None:
        momentum = self._schedule(state.epoch)
        if not 0 <= momentum <= 1:
            raise UsageError(
                f"A momentum lies from 0 to 1, but epoch {state.epoch} has {momentum}."
            )
        for module in state.model.modules():
            if isinstance(module, compat.BatchNorm):
                module.momentum = momentum

    on_epoch_end = on_fit_start
