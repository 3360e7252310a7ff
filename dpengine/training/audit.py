"""Looking, now and then, at what a step's forward wrote into the model."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn

from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.replica.divergence import Divergence, differs
from dpengine.parallel.replica.replicas import Replicas
from dpengine.parallel.replica.rollback import Rollback
from dpengine.training.step_functions import Learner


def is_due(number: int) -> bool:
    """Steps 1, 2, 4, 8 and so on, then every 256th. Comparing all weights is too slow for each."""
    return number.bit_count() == 1 or number % 256 == 0


class Audit:
    """Made before the step. After it, `flags` are read with the losses and given to `conclude`."""

    def __init__(
        self, replicas: Replicas[Learner], merged: Sequence[Layer], is_alone: bool
    ) -> None:
        self._replicas = replicas
        self._state = Divergence(replicas.master.model, {id(layer.master) for layer in merged})
        # Replicas that share weights, or are in other processes, can't be compared afterwards.
        watch = not is_alone or replicas.devices[0] in replicas.devices[1:]
        self.weights = Rollback(
            x for x in replicas.tensors if watch and isinstance(x, nn.Parameter)
        )
        self.written: list[Tensor] = []
        self._names: list[str] = []

    def flags(self, busy: Sequence[int]) -> list[Tensor | bool]:
        """`busy` lists the replicas that had a shard in every round."""
        models = [self._replicas.modules[index].model for index in busy]
        diverged = self._state.flags(models) if len(models) > 1 else {}
        self._names = list(diverged)
        return [*diverged.values(), *(differs(*pair, rounding=0) for pair in self.weights)]

    def conclude(self, flags: Sequence[Any]) -> list[str]:
        """The names of what diverged, or was raced for. Written weights are no longer shared."""
        replicas = self._replicas
        self.written = written = [
            weight for weight, _ in compress(self.weights, flags[len(self._names) :])
        ]
        may_race = replicas.devices[0] in replicas.devices[1:]
        raced = {id(weight) for weight in written if may_race and replicas.shares(weight)}
        replicas.keep_apart(written)
        names = [name for name, x in replicas.master.model.named_parameters() if id(x) in raced]
        return [*compress(self._names, flags), *names]
