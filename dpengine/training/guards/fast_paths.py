"""Repeating a step whose shortcuts turn out to have been wrong."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from dpengine.parallel.device.transfer import read
from dpengine.parallel.threads.serial import RetryStep
from dpengine.training.guards.guard import Guard
from dpengine.training.step_types import StepResult


class StaleWeights(Guard):
    """Notices a frozen weight that was not sent to the clones, although it had been edited."""

    def before_backward(self, losses: Sequence[Tensor], replicas: Sequence[int]) -> None:
        """Other processes must hear of a retry before the step's last message."""
        if self._world.size > 1 and 0 in replicas:
            self._retry_if_stale(read(self._flags(), self._runner.devices[0]))

    def measure(self, result: StepResult) -> Sequence[Any]:
        return self._flags() if self._world.size == 1 else ()

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        self._retry_if_stale(measured)

    def _flags(self) -> list[Tensor | None]:
        return [bucket.differs for bucket in self._replicas.frozen_buckets]

    def _retry_if_stale(self, flags: Sequence[Any]) -> None:
        edited = list(compress(self._replicas.frozen_buckets, flags))
        for bucket in edited:
            bucket.is_edited = True
        if any(bucket.was_skipped for bucket in edited):
            raise RetryStep("a frozen weight was edited, so it is sent at every step from now on")


class WrongSums(Guard):
    """Compares the first sums that were made during backward with plain ones."""

    def measure(self, result: StepResult) -> Sequence[Any]:
        return self._replicas.reducer.mismatches

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        is_wrong = any(measured)
        if measured and self._world.sums_gradients:  # otherwise each process has its own plan
            is_wrong = self._world.any("checking the sums", is_wrong)
        if is_wrong:
            self._replicas.reducer.overlap.fail("a sum differs from the plain one")
            raise RetryStep("the gradients must be summed after backward")
