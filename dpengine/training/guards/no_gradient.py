"""Refusing a loss that has no gradient."""

from collections.abc import Sequence
from typing import Any

from dpengine.errors import UsageError
from dpengine.log import warn
from dpengine.training.guards.guard import Guard
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult, UpdatePlan


class NoGradient(Guard):
    def __init__(self, runner: ReplicaRunner, plan: UpdatePlan) -> None:
        super().__init__(runner)
        self._name, self._is_update = plan.name, plan.optimization.owns_its_gradients
        self._is_first = True

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if not result.loss.terms:
            return
        is_first, self._is_first = self._is_first, False
        if result.loss.has_gradient and not (is_first and self._is_update):
            return
        if self._replicas.reducer.gradients(0):  # it may have come from another process
            return
        if not result.loss.has_gradient:
            raise UsageError(
                "The loss doesn't depend on any trainable parameter. Compute it from the model "
                "that the step function is given, without .detach(), .item() or torch.no_grad()."
            )
        warn(
            f"The loss of the update {self._name or 0!r} reaches none of its optimizer's "
            "parameters, so it trains nothing. Check that it has the right optimizer, and that "
            "it doesn't detach their output."
        )
