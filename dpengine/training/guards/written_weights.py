"""Finding the frozen weights that forward writes, such as those of an averaged teacher."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.parallel.device.checksum import checksum
from dpengine.parallel.device.flat import can_flatten
from dpengine.training.guards.guard import Guard, is_periodic_check_due
from dpengine.training.step_types import StepResult


class WrittenWeights(Guard):
    """Once they are known, a step that is repeated doesn't write them twice.

    It compares checksums, because a copy of all weights may not fit on the device.
    """

    _before: Sequence[tuple[Tensor, Tensor]] = ()

    def before_forward(self, number: int) -> None:
        tensors = self._replicas.tensors if is_periodic_check_due(number) else ()
        frozen = [x for x in tensors if isinstance(x, nn.Parameter) and not x.requires_grad]
        self._before = [(x, checksum(x)) for x in frozen if can_flatten(x)]

    def measure(self, result: StepResult) -> Sequence[Any]:
        pairs = [(checksum(weight), before) for weight, before in self._before]
        return [now.shape != then.shape or torch.ne(now, then).any() for now, then in pairs]

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if any(measured):
            self._replicas.mark_as_written(x for x, _ in compress(self._before, measured))
