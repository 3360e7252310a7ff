"""Periodic check that forward left the same state on every replica."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn

from dpengine.parallel.replica.divergence import Divergence, differs
from dpengine.training.forward_state import merged_norms
from dpengine.training.guards.guard import Guard, is_periodic_check_due
from dpengine.training.optim.norm import norm_of
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep
from dpengine.training.step_types import StepResult


class DivergedState(Guard):
    """Names the state that differs. It also finds the weights that forward writes."""

    def __init__(self, runner: ReplicaRunner, step: LearnerStep) -> None:
        super().__init__(runner)
        self._step = step
        self._has_shared_weights = runner.devices[0] in runner.devices[1:]
        self._state: Divergence | None = None
        self._saved_weights: list[tuple[Tensor, Tensor]] = []
        self._names: list[str] = []

    def before_forward(self, number: int) -> None:
        self._state, self._saved_weights = None, []
        if self._world.width > 1 and is_periodic_check_due(number):
            merged = {id(layer.master) for layer in merged_norms(self._runner, self._step)}
            self._state = Divergence(self._replicas.master.model, merged)
            # Replicas that share weights, or are in other processes, can't be compared afterwards.
            if self._has_shared_weights or self._world.size > 1:
                weights = [x for x in self._replicas.tensors if isinstance(x, nn.Parameter)]
                self._saved_weights = list(self._replicas.also_save(weights))

    def measure(self, result: StepResult) -> Sequence[Any]:
        if not self._state:
            return ()
        busy = min(len(self._world.own(shards)) for shards in result.rounds)
        models = [replica.model for replica in self._replicas.modules[:busy]]
        flags = self._state.flags(models) if busy > 1 else {}
        self._names = list(flags)
        return [*flags.values(), *(differs(*pair, rounding=0) for pair in self._saved_weights)]

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        saved, self._saved_weights = self._saved_weights, []
        if not self._state or not result.is_finite:
            return
        written = {
            id(weight): weight for weight, _ in compress(saved, measured[len(self._names) :])
        }
        weights = dict(self._replicas.master.model.named_parameters())
        names = [name for name, weight in weights.items() if id(weight) in written]
        raced = [x for x in names if self._has_shared_weights and self._replicas.shares(weights[x])]
        self._replicas.mark_as_written(written.values())
        result.diverged = [*compress(self._names, measured), *raced]
        if self._world.sums_gradients:
            result.written_weights = sorted(
                set[str]().union(*self._world.exchange("auditing", names))
            )
            norms = [float(norm_of([weights[name].detach()])) for name in result.written_weights]
            everyones = self._world.exchange("comparing written weights", norms)
            for name, *each in zip(result.written_weights, *everyones, strict=True):
                result.diverged += [name] * (len(set(each)) > 1)
