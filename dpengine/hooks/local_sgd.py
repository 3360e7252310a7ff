"""Averaging weights now and then, in place of summing gradients at every step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from dpengine.errors import UsageError, require_positive
from dpengine.log import warn
from dpengine.training.state import State


class LocalSGD:
    """Lets each torchrun process train by itself, and averages their weights at an interval.

    Use it when the network between machines is slow. It is a different algorithm, so training is
    not exact. The weights are also averaged before each evaluation, and at the end of each epoch
    and of `fit`. In a single process, it does nothing.

    Args:
        steps: The number of steps between two averages.
        after: The number of ordinary steps at the start of the run, in which gradients are summed.

    Raises:
        UsageError: `steps` is below 1, or `after` is below 0.
    """

    def __init__(self, steps: int = 8, *, after: int = 0) -> None:
        require_positive("steps", steps)
        if not isinstance(after, int) or after < 0:
            raise UsageError(f"after must be a number of steps, not {after!r}.")
        self._steps, self._after, self._last_step = steps, after, 0

    def on_fit_start(self, state: State) -> None:
        self._have_drifted = False
        self._world = world = state.world
        if world.size > 1 and state.step > max(self._after, self._last_step):
            warn(
                "With LocalSGD the run does not continue exactly as it would have: all processes "
                "start from the main one's weights and optimizer state."
            )
        state.cleanup.callback(setattr, world, "sums_gradients", world.sums_gradients)
        state.while_evaluating.insert(0, partial(self._averaged, state))

    def on_step_start(self, state: State) -> None:
        if self._world.size > 1 and state.step >= self._after:
            self._world.sums_gradients, self._have_drifted = False, True

    def on_step_end(self, state: State) -> None:
        self._last_step = state.step
        if (state.step - self._after) % self._steps == 0 or state.step == state.total_steps:
            self._average(state)

    def on_epoch_end(self, state: State) -> None:
        self._average(state)

    def on_fit_end(self, state: State) -> None:
        self._average(state)

    @contextmanager
    def _averaged(self, state: State) -> Iterator[None]:
        self._average(state)
        yield

    def _average(self, state: State) -> None:
        if self._have_drifted:
            weights = [
                x for each in state.optimizers for g in each.param_groups for x in g["params"]
            ]
            self._world.average(weights)
        self._have_drifted = False
