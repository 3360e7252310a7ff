"""Refusing a loss that has no gradient."""

from collections.abc import Sequence
from typing import Any

from dpengine.errors import UsageError
from dpengine.training.guards.guard import Guard
from dpengine.training.step_types import StepResult


class NoGradient(Guard):
    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if result.loss.has_gradient or not result.loss.terms:
            return
        if self._world.size == 1 or not self._replicas.reducer.gradients(
            0
        ):  # another process may have one
            raise UsageError(
                "The loss doesn't depend on any trainable parameter. Compute it from the model "
                "that the step is given, without .detach(), .item() or torch.no_grad()."
            )
