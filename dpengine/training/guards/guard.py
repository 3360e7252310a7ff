"""The interface of a guard."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult


class Guard:
    """Override the methods that you need. An error that one of them raises undoes the step."""

    is_periodic = False
    """If so, it runs only in steps 1, 2, 4, 8 and so on, and then in every 256th."""

    def __init__(self, runner: ReplicaRunner) -> None:
        self._runner, self._replicas, self._world = runner, runner.replicas, runner.world

    def before_forward(self, number: int) -> None:
        """The replicas are up to date. `number` counts the Engine's steps from 1."""

    def before_backward(self, losses: Sequence[Tensor], replicas: Sequence[int]) -> None:
        """On a replica's thread, with losses that only these replicas should have computed."""

    def measure(self, result: StepResult) -> Sequence[Any]:
        """The gradients are summed. Return any tensors to read. Don't wait for a device here."""
        return ()

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        """Before the update, with what `measure` returned, now on the host."""


class ActiveGuards:
    """For each method, the guards that override it and that run in this kind of step."""

    def __init__(self, guards: Sequence[Guard], periodic_too: bool) -> None:
        def overriding(name: str) -> list[Guard]:
            active = (guard for guard in guards if periodic_too or not guard.is_periodic)
            return [x for x in active if getattr(type(x), name) is not getattr(Guard, name)]

        self.before_forward = overriding("before_forward")
        self.before_backward = overriding("before_backward")
        self.measure, self.check = overriding("measure"), overriding("check")
