"""One step's forward and backward passes, ending with the summed gradient on the master."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.scatter import Shard
from dpengine.training.executor import Executor
from dpengine.training.report import Report, report_of, require_loss
from dpengine.training.steps import LearnerStep
from dpengine.training.strays import require_own_parameters
from dpengine.training.tally import Tally
from dpengine.training.weighting import Weighting

_Weighted = list[tuple[Any, float]]


class Gradients:
    """Computes the gradient of the total loss over a step's batches.

    The total is linear in the replicas' loss terms, so its backward pass starts as one weight per
    term, worked out from the counts. Each replica continues from there on its own thread; one
    joint `backward()` would run CPU replicas one after the other.
    """

    def __init__(self, executor: Executor, step: LearnerStep) -> None:
        self._executor = executor
        self._replicas = executor.replicas
        self._step = step
        self._unchecked = set(range(len(self._replicas.devices)))
        self._warned = False

    def compute(self, batches: Sequence[Any]) -> tuple[dict[str, Any], bool]:
        """The merged reported values, and whether anything counted towards the loss."""
        rounds = list(self._executor.rounds(batches))
        tally = Tally(self._replicas.devices[0])
        weighting = Weighting(len(rounds), self._replicas.devices[0])
        self._replicas.refresh()
        with torch.enable_grad(), self._replicas.summing_gradients():
            counted = [self._run_round(shards, tally, weighting) for shards in rounds]
        if not weighting.is_exact and not self._warned:
            self._warned = True
            warnings.warn(
                "The loss has terms with different counts, and accumulation can't weight them all "
                "exactly. For the exact gradient, use one batch per device a step.",
                stacklevel=2,
            )
        needs_gradient = [flag for flags in counted for flag in flags]
        if needs_gradient and not any(needs_gradient):
            raise UsageError(
                "The loss doesn't depend on any trainable parameter. Compute it from the model "
                "that the step is given, without .detach(), .item() or torch.no_grad()."
            )
        return tally.results(), bool(needs_gradient)

    def _run_round(self, shards: list[Shard], tally: Tally, weighting: Weighting) -> list[bool]:
        """For each term that counted, whether it had a gradient."""
        reports = self._executor.forward(self._step, shards, _digest)
        losses = {index: report["loss"] for index, report in enumerate(reports) if report}
        shrink, weights = weighting.add_round(list(losses.values()))
        for report in reports:
            tally.add(report)

        # Idle replicas have earlier rounds' gradients to shrink too.
        busy = len(shards) if shrink == 1 else len(self._replicas.devices)
        terms: list[_Weighted] = [[] for _ in range(busy)]
        for (index, loss), own in zip(losses.items(), weights, strict=True):
            terms[index] = [(t.value, w) for t, w in zip(loss.terms, own, strict=True) if w]
        self._replicas.run([partial(self._backward, i, shrink, own) for i, own in enumerate(terms)])
        return [_has_gradient(value) for own in terms for value, _ in own]

    def _backward(self, index: int, shrink: float, terms: _Weighted) -> None:
        if shrink != 1:
            self._replicas.scale_gradients(index, shrink)
        live = [(value, weight) for value, weight in terms if _has_gradient(value)]
        if not live:
            return
        values = [value for value, _ in live]
        if index in self._unchecked:
            require_own_parameters(values, self._replicas, index)
            self._unchecked.discard(index)
        # Otherwise autograd would hand the work to its one thread per device.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(values, [torch.full_like(*term) for term in live])


def _digest(output: Any, shard: Shard) -> Report:
    if output is None:
        return {}
    report = report_of(output, shard.weight)
    require_loss(report, output)
    return report


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
