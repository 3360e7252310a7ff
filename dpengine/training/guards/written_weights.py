"""Finding the weights that forward writes, such as those of an averaged teacher."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn

from dpengine.parallel.device.flat import can_flatten
from dpengine.parallel.replica.divergence import differs
from dpengine.parallel.replica.writes import fingerprint, is_periodic_check_due
from dpengine.training.guards.guard import Guard
from dpengine.training.optim.norm import norm_of
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult


class WrittenWeights(Guard):
    """Once they are known, replicas don't share them, and a repeated step writes them only once.

    Version counters are read at every step. Edits through `.data` show in the periodic check, which
    compares fingerprints, because a copy of all weights may not fit on the device.
    """

    def __init__(self, runner: ReplicaRunner) -> None:
        super().__init__(runner)
        self._has_shared_weights = runner.devices[0] in runner.devices[1:]
        self._is_due = False
        self._before: list[tuple[Tensor, Tensor]] = []
        self._names: set[str] = set()
        self._key = object()  # the guard itself would make a reference cycle
        self._replicas.looks[self._key] = 0

    def before_forward(self, number: int) -> None:
        self._is_due, self._before = is_periodic_check_due(number), []
        if self._is_due:
            weights = [x for x in self._replicas.tensors if isinstance(x, nn.Parameter)]
            # Replicas that share weights, or are in other processes, can't be compared afterwards.
            if not self._has_shared_weights and self._world.size == 1:
                weights = [x for x in weights if not x.requires_grad]
            elif number == 1:
                self._replicas.also_save(weights)
            self._before = [(x, fingerprint([x])) for x in weights if can_flatten(x)]

    def measure(self, result: StepResult) -> Sequence[Any]:
        result.written = self._replicas.written()
        return self._before and [differs(fingerprint([x]), then) for x, then in self._before]

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if not (result.is_finite and (self._is_due or result.written)):
            return
        edited = [*result.written, *(weight for weight, _ in compress(self._before, measured))]
        is_known = self._replicas.is_known_as_written
        new = {id(x): x for x in edited if isinstance(x, nn.Parameter) and not is_known(x)}
        for name, weight in self._replicas.master.named_parameters() if new else ():
            if id(weight) in new:
                self._names.add(name)
                if self._has_shared_weights and self._replicas.shares(weight):  # they have raced
                    result.diverged.append(name.removeprefix("model."))
        self._replicas.looks[self._key] += self._is_due
        self._replicas.mark_as_written(new.values())
        if self._is_due and self._world.sums_gradients:
            self._compare_processes(result)

    def _compare_processes(self, result: StepResult) -> None:
        weights = dict(self._replicas.master.named_parameters())
        everyones = self._world.exchange("auditing", self._names & weights.keys())
        result.written_weights = sorted(set[str]().union(*everyones))
        norms = [float(norm_of([weights[name].detach()])) for name in result.written_weights]
        is_busy = all(map(self._world.own, result.rounds))  # an idle process has written nothing
        compared = self._world.exchange("comparing written weights", norms if is_busy else [])
        for name, *each in zip(result.written_weights, *filter(None, compared), strict=True):
            result.diverged += [name.removeprefix("model.")] * (len(set(each)) > 1)
