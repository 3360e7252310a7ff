"""Checks that forward left the same state on every replica."""

from collections.abc import Sequence
from itertools import compress, filterfalse
from typing import Any

from torch import Tensor, nn

from dpengine.parallel.device.flat import can_flatten
from dpengine.parallel.replica.divergence import differs, flagged
from dpengine.parallel.replica.writes import fingerprint, is_periodic_check_due
from dpengine.training.forward_state import merged_norms
from dpengine.training.guards.guard import Guard
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep
from dpengine.training.step_types import StepResult


class DivergedState(Guard):
    """Names the state that differs. It must come after `WrittenWeights`.

    The periodic check compares everything. Other steps compare what they notice: an assignment, a
    weight's first edit, or buffers whose fingerprints differ between the replicas.
    """

    def __init__(self, runner: ReplicaRunner, step: LearnerStep) -> None:
        super().__init__(runner)
        self._step, self._version = step, -1
        self._differing: set[int] = set()  # the ids of buffers that need no more watching

    def before_forward(self, number: int) -> None:
        self._is_due = is_periodic_check_due(number)
        if self._version != self._replicas.version:
            self._version = self._replicas.version
            self._merged = {id(x.master) for x in merged_norms(self._runner, self._step)}
            self._buffers = self._buffers_to_watch()

    def measure(self, result: StepResult) -> Sequence[Any]:
        replicas, self._flags = self._replicas, {}
        self._busy = min(len(self._world.own(shards)) for shards in result.rounds)
        weights = [x for x in result.written if isinstance(x, nn.Parameter)]
        suspects = list(filterfalse(replicas.is_known_as_written, weights))
        if self._is_due or suspects or not replicas.clones_are_current:
            self._flags = replicas.compare(
                self._busy, self._merged, None if self._is_due else suspects
            )
        if not (self._buffers and replicas.clones_have_run and self._busy > 1):
            return list(self._flags.values())
        first, *others = map(
            fingerprint, zip(*(x[: self._busy] for x in self._buffers), strict=True)
        )
        return [*self._flags.values(), *(differs(first, other) for other in others)]

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if not result.is_finite:
            return
        names = list(compress(self._flags, measured))
        if any(measured[len(self._flags) :]):
            names += self._compare_buffers()
        result.diverged = list(dict.fromkeys([*names, *result.diverged]))

    def _compare_buffers(self) -> list[str]:
        """This waits for the devices again, but only once for each buffer."""
        home, flags = self._runner.devices[0], {}
        for place, (first, *others) in enumerate(self._buffers):
            for replica, other in enumerate(others[: self._busy - 1]):
                flags[place, replica] = differs(first, other, rounding=0)
        places = {place for place, _ in flagged(flags, home)}
        self._differing |= {id(self._buffers[place][0]) for place in places}
        self._buffers = self._buffers_to_watch()
        return flagged(self._replicas.compare(self._busy, self._merged), home)

    def _buffers_to_watch(self) -> list[tuple[Tensor, ...]]:
        """Each replica's copies of the dense tensors that are neither weights nor BatchNorm's."""
        replicas, home = self._replicas, self._runner.devices[0]
        others = self._differing | {id(x) for y in replicas.norms for x in y.master.buffers()}
        return [
            copies
            for copies in zip(*replicas.rows, strict=True)
            if not (isinstance(x := copies[0], nn.Parameter) or id(x) in others)
            and x.is_leaf
            and x.device == home
            and can_flatten(x)
        ]
