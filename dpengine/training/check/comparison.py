"""`Engine.check`: the devices against one, on the user's own model and first batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batch.move import cloned
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.replica.lazy import has_lazy_layers
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.replicas import Replicas
from dpengine.parallel.replica.rollback import Rollback
from dpengine.parallel.replica.structure_guard import StructureGuard
from dpengine.parallel.threads.generators import Generators
from dpengine.training.check import diagnosis, reference
from dpengine.training.check.report import CheckReport
from dpengine.training.data.loaders import is_one_shot, own_generators_kept
from dpengine.training.guards import guards_for
from dpengine.training.optim.norm import norm_of
from dpengine.training.optim.precision import Precision
from dpengine.training.run import Run
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step import TrainStep
from dpengine.training.step_types import StepOptions, StepResult

_ROUNDS = 2

# What rounding alone stays well within, unless the model amplifies it.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-3}

# A larger difference is a fault only above this multiple of the model's own noise. The noise comes
# in jumps, as when a ReLU's input changes sign, so it is measured several times.
_NOISE_MARGIN = 3
_NOISE_TRIALS = 4

Grads = dict[str, Tensor]


def check(run: Run, loader: Iterable[Any]) -> CheckReport:
    if is_one_shot(loader):
        raise UsageError("check would use up this iterator's batches. Pass a DataLoader or a list.")
    if has_lazy_layers(run.learner):
        raise UsageError(
            "check would give the lazy layers their weights. Call the model once first."
        )
    comparison, generators = _Comparison(run), Generators(run.runner.replicas.devices)
    per_round = 1 if run.runner.sharder.split else len(run.runner.replicas.devices)
    with (
        _undone(run.learner),
        generators.borrowed(),
        own_generators_kept(loader),
        reference.without_tf32(),
    ):
        if not run.learner.model.training:  # as fit would
            run.learner.train()
        batches = list(islice(loader, _ROUNDS * per_round))
        if not batches:
            raise UsageError("The loader gave no batches. Check its data set and drop_last.")
        for start in range(0, len(batches), per_round):
            comparison.add_round(batches[start : start + per_round])
    return comparison.conclude()


class _Comparison:
    def __init__(self, run: Run) -> None:
        self._run, self._learner = run, run.learner
        devices = run.runner.replicas.devices
        # Replicas of its own, so that the run learns nothing from this. Autocast would blur it.
        replicas = Replicas(run.learner, devices)
        self._runner = ReplicaRunner(
            replicas, run.runner.sharder.split, Precision(), run.runner.sync_bn.all_layers
        )
        guards = guards_for(self._runner, run.step_function, run.optimization, quiet=True)
        self._step = TrainStep(self._runner, run.step_function, guards)
        self._report = CheckReport(list(map(str, devices)))
        self._results: list[StepResult] = []
        self._reached: set[str] = set()
        self._trainable = {name: x for name, x in run.learner.named_parameters() if x.requires_grad}
        self._tolerance = max(
            (_TOLERANCES.get(x.dtype.to_real(), 5e-2) for x in self._trainable.values()), default=0
        )
        self._differs_in_sequence = self._differs_as_one_batch = False
        self._noise = 0.0  # the largest that has explained a difference

    def add_round(self, batches: Sequence[Any]) -> None:
        result, grads = self._in_parallel(batches)
        self._results.append(result)
        self._reached |= grads.keys()
        if not result.is_usable:
            return
        try:
            drew = self._compare_in_sequence(batches, result.rounds[0], grads)
            self._compare_as_one_batch(batches, None if drew else grads)
        except torch.OutOfMemoryError:
            self._note("One device has too little memory for a round. Try with smaller batches.")

    def conclude(self) -> CheckReport:
        unreached = [x.removeprefix("model.") for x in self._trainable if x not in self._reached]
        differs = self._differs_in_sequence, self._differs_as_one_batch
        if self._noise and not any(differs):
            self._note(
                f"Rounding alone moves this model's gradient by {self._noise:.1e} or more on one "
                "device, so the noise is too large to tell whether a difference of this size is a "
                "fault. For a sharper check, use float64 for the model and its inputs."
            )
        findings = diagnosis.Findings(self._report, self._results, unreached, *differs)
        self._report.problems = dict(findings.problems(self._runner, self._run.batches_per_step))
        return self._report

    def _compare_in_sequence(
        self, batches: Sequence[Any], shards: list[Shard], grads: Grads
    ) -> bool:
        synced = [
            x.master for x in self._runner.replicas.norms if self._runner.sync_bn.is_synced(x)
        ]
        is_mixed = len({device.type for device in self._runner.replicas.devices}) > 1
        with _undone(self._learner), ExitStack() as stack:
            if synced and len(shards) > 1:  # one device can't sync batches that come in sequence
                for layer in synced:
                    layer.eval()
                if any(layer.running_mean is None for layer in synced):
                    return False
                _, grads = self._in_parallel(batches)
            drew, expected = self._alone(shards)
            if drew and is_mixed:  # each type of device draws other numbers from the same seed
                stack.enter_context(self._without_dropout())
                _, grads = self._in_parallel(batches)
                still_draws, expected = self._alone(shards)
                if still_draws:
                    self._note("The step is random even in eval mode, and device types differ.")
                    return True
            difference = _difference(grads, expected)
            self._report.in_sequence = max(self._report.in_sequence or 0, difference)
            self._differs_in_sequence |= not self._is_rounding(difference, shards, expected)
        return drew

    def _compare_as_one_batch(self, batches: Sequence[Any], grads: Grads | None) -> None:
        whole = batches[0] if len(batches) == 1 else reference.joined(batches)
        if whole is None:
            return self._note("The batches differ in shape, so they were not compared as one.")
        shards = [Shard(whole, 1)]
        with _undone(self._learner), ExitStack() as stack:
            try:
                if grads is None:  # one batch would draw other dropout masks
                    stack.enter_context(self._without_dropout())
                    _, grads = self._in_parallel(batches)
                drew, expected = self._alone(shards)
            except Exception as error:
                return self._note(f"The step can't take the batches as one ({error!r}).")
            if drew:
                return self._note(
                    "The step is random even in eval mode, so one batch would differ."
                )
            difference = _difference(grads, expected)
            self._report.as_one_batch = max(self._report.as_one_batch or 0, difference)
            self._differs_as_one_batch |= not self._is_rounding(difference, shards, expected)
        return None

    def _without_dropout(self) -> AbstractContextManager[None]:
        """Eval mode for all but BatchNorm. The caller undoes it."""
        norms = [x.master for x in self._runner.replicas.norms if x.master.training]
        self._learner.eval()
        for layer in norms:
            layer.train()
        return reference.without_cudnn_rnns(self._learner)

    def _is_rounding(self, difference: float, shards: Sequence[Shard], expected: Grads) -> bool:
        """Whether one device's gradient moves about as far when its weights are rounded otherwise.

        A deep network with BatchNorm can turn a change in the last bit into several percent.
        """
        if difference <= self._tolerance:
            return True
        for trial in range(_NOISE_TRIALS):
            with _undone(self._learner):
                reference.nudge_weights(self._learner, seed=trial)
                noise = _difference(self._alone(shards)[1], expected)
            if difference <= _NOISE_MARGIN * noise < math.inf:
                self._noise = max(self._noise, noise)
                return True
        return False

    def _in_parallel(self, batches: Sequence[Any]) -> tuple[StepResult, Grads]:
        with _undone(self._learner):
            result = self._step(batches, StepOptions((self._run.seed, 0)))
            return result, self._grads()

    def _alone(self, shards: Sequence[Shard]) -> tuple[bool, Grads]:
        run, device = self._run, self._runner.replicas.devices[0]
        with _undone(self._learner):
            self._learner.zero_grad()
            shards = cloned(shards)
            drew = reference.backward_alone(
                run.learner, run.step_function, shards, device, (run.seed, 0)
            )
            return drew, self._grads()

    def _grads(self) -> Grads:
        return {name: x.grad for name, x in self._learner.named_parameters() if x.grad is not None}

    def _note(self, text: str) -> None:
        if text not in self._report.notes:
            self._report.notes.append(text)


def _difference(grads: Grads, expected: Grads) -> float:
    gaps = [
        grads[name] if name not in expected else grads[name].to_dense() - expected[name].to_dense()
        for name in grads
    ]
    gaps += [expected[name] for name in expected if name not in grads]
    gap, size = (float(norm_of(each)) for each in (gaps, expected.values()))
    ratio = gap / size if size else math.inf * gap if gap else 0.0
    return math.inf if math.isnan(ratio) else ratio


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    graph = ModuleGraph(model)
    rollback = Rollback(graph.tensors, StructureGuard(graph.private.values()))
    grads = [(tensor, tensor.grad) for tensor in graph.tensors if tensor.is_leaf]
    try:
        yield
    finally:
        rollback.restore(settings_too=True)
        for tensor, grad in grads:
            tensor.grad = grad
