"""Keeping infinities and NaNs away from the weights, and finding where they began."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.resolve import CPU
from dpengine.training.guards.guard import Guard
from dpengine.training.optim.norm import norm_of, stored_values
from dpengine.training.step_types import StepResult


class NonFinite(Guard):
    """Marks a step whose loss, gradient or BatchNorm statistics are not finite."""

    def measure(self, result: StepResult) -> Sequence[Any]:
        return [norm_of(self._statistics())] if self._replicas.norms else ()

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        loss = result.values.get("loss", 0.0)
        # A norm can overflow although every value is finite.
        result.is_finite = math.isfinite(result.grad_norm + loss + sum(measured)) or _are_finite(
            [loss, self._statistics(), self._replicas.reducer.gradients(0)]
        )
        if not self._world.sums_gradients:  # or all processes have the same numbers
            result.is_finite = not self._world.any("checking gradients", not result.is_finite)
        if not result.is_finite:
            result.faulty_replicas = self._blame(result)
            result.overflowed = _are_finite([loss, self._statistics()])

    def _statistics(self) -> list[Tensor]:
        return [x.master.running_var for x in self._replicas.norms if x.tracks_statistics]

    def _blame(self, result: StepResult) -> list[int]:
        """The replicas that show the earliest sign of the fault."""
        reducer, clones = self._replicas.reducer, range(1, len(self._replicas.devices))
        gradients = [(replica, reducer.flat_gradients(replica)) for replica in clones]
        suspects = self._failing(result.loss.terms) or self._failing(gradients)
        # Synced BatchNorm spreads the fault to all, and a mask may be infinite on purpose.
        bad_input = self._failing(
            (replica, move(shard.batch, CPU))
            for shards in result.rounds
            for replica, shard in enumerate(self._world.own(shards))
        )
        # The sum has overwritten the master's gradient, so it is blamed by elimination.
        unproven = [0] if reducer.is_all_in_buckets and self._world.size == 1 else None
        return sorted(
            suspects & bad_input or suspects or bad_input or unproven or range(self._world.width)
        )

    def _failing(self, values: Iterable[tuple[int, Any]]) -> set[int]:
        first = self._world.first_replica
        own = [first + replica for replica, value in values if not _are_finite(value)]
        return set(chain(*self._world.exchange("tracing a fault", own)))


def _are_finite(nested: Any) -> bool:
    tensors = (getattr(leaf, "F", leaf) for leaf in leaves(nested))  # a sparse tensor's features
    numbers = (torch.as_tensor(x) for x in tensors if isinstance(x, float | Tensor))
    return all(stored_values(x).isfinite().all() for x in numbers)
