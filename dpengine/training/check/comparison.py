"""`Engine.check`: the devices against one, on the user's own model and first batches."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batch.move import cloned
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.replica.lazy import has_lazy_layers
from dpengine.parallel.replica.replicas import Replicas
from dpengine.parallel.threads.generators import Generators
from dpengine.training.check import diagnosis, reference
from dpengine.training.check.report import CheckReport
from dpengine.training.check.validation import ValidationCheck
from dpengine.training.data.loaders import is_one_shot, own_generators_kept
from dpengine.training.guards import guards_for
from dpengine.training.optim.norm import norm_of
from dpengine.training.optim.precision import Precision
from dpengine.training.run import Run
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step import TrainStep
from dpengine.training.step_types import StepOptions, StepResult, UpdatePlan

_ROUNDS = 2

# What rounding alone stays well within, unless the model amplifies it.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-3}

# A larger difference is a fault only above this multiple of the model's own noise. The noise comes
# in jumps, as when a ReLU's input changes sign, so it is measured several times.
_NOISE_MARGIN = 3
_NOISE_TRIALS = 4

_OTHER_DRAWS = " With split=True, another number of devices draws other numbers in training."

Grads = dict[str, Tensor]


def check(run: Run, loader: Iterable[Any], val_loaders: Sequence[Iterable[Any]]) -> CheckReport:
    if any(map(is_one_shot, [loader, *val_loaders])):
        raise UsageError("check would use up this iterator's batches. Pass a DataLoader or a list.")
    if has_lazy_layers(run.learner):
        raise UsageError(
            "check would give the lazy layers their weights. Call the model once first."
        )
    devices = run.runner.devices
    report = CheckReport(list(map(str, devices)))
    per_round = 1 if run.runner.sharder.split else len(devices)
    with reference.undone(run.learner), Generators(devices).borrowed(), reference.without_tf32():
        if not run.learner.model.training:  # as fit would
            run.learner.train()
        batches = _first_batches(loader, _ROUNDS * per_round)
        for plan in run.plans:
            comparison = _Comparison(run, plan, report)
            for start in range(0, len(batches), per_round):
                comparison.add_round(batches[start : start + per_round])
            comparison.conclude()
        val_rounds = [_first_batches(each, per_round) for each in val_loaders]
        _check_validation(run, val_rounds, batches[:per_round], report)
    return report


def _first_batches(loader: Iterable[Any], count: int) -> list[Any]:
    with own_generators_kept(loader):
        if batches := list(islice(loader, count)):
            return batches
    raise UsageError("The loader gave no batches. Check its data set and drop_last.")


def _check_validation(
    run: Run, rounds: Sequence[Sequence[Any]], training_round: Sequence[Any], report: CheckReport
) -> None:
    has_own_step = run.validation.step is not None
    if not (rounds or has_own_step) and run.plans[0].optimization.owns_its_gradients:
        return
    step, tolerance = run.evaluation_step(None, None), _tolerance(run.learner.parameters())
    validation = ValidationCheck(run, step, tolerance)
    for batches in rounds or [training_round]:
        validation.add(batches, is_real=bool(rounds) or has_own_step)
    report.notes += validation.notes
    if problems := [
        x for x in dict.fromkeys(validation.problems) if x not in report.problems.values()
    ]:
        report.problems["validation"] = " ".join(problems)


def _tolerance(weights: Iterable[Tensor]) -> float:
    dtypes = {x.dtype.to_real() for x in weights if x.is_floating_point() or x.is_complex()}
    return max((_TOLERANCES.get(dtype, 5e-2) for dtype in dtypes), default=0)


class _Comparison:
    """Compares one update's gradient with one device's. Every update sees the present weights."""

    def __init__(self, run: Run, plan: UpdatePlan, report: CheckReport) -> None:
        self._run, self._learner, self._plan, self._report = run, run.learner, plan, report
        # Replicas of its own, so that the run learns nothing from this. Autocast would blur it.
        replicas = Replicas(run.learner, run.runner.devices)
        self._runner = ReplicaRunner(
            replicas, run.runner.sharder.split, Precision(), run.runner.sync_bn.all_layers
        )
        self._step = TrainStep(self._runner, plan, guards_for(self._runner, plan, quiet=True))
        self._results: list[StepResult] = []
        self._reached: set[str] = set()
        own = plan.optimization if plan.optimization.owns_its_gradients else run.learner
        wanted = {id(x) for x in own.parameters() if x.requires_grad}
        self._trainable = {name: x for name, x in run.learner.named_parameters() if id(x) in wanted}
        self._tolerance = _tolerance(self._trainable.values())
        self._differs_in_sequence = self._differs_as_one_batch = self._was_compared_as_one = False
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

    def conclude(self) -> None:
        unreached = [x.removeprefix("model.") for x in self._trainable if x not in self._reached]
        # State that advances with each call differs in sequence, and may still be exact.
        is_suspect = self._differs_as_one_batch or any(each.diverged for each in self._results)
        is_exact = self._was_compared_as_one and not is_suspect
        differs = self._differs_in_sequence and not is_exact, self._differs_as_one_batch
        if self._noise and not any(differs):
            self._note(
                f"Rounding alone moves this model's gradient by {self._noise:.1e} or more on one "
                "device, so the noise is too large to tell whether a difference of this size is a "
                "fault. For a sharper check, use float64 for the model and its inputs."
            )
        findings = diagnosis.Findings(self._report, self._results, unreached, *differs)
        where = f"In the update {self._plan.name!r}: " if self._plan.name else ""
        for kind, text in findings.problems(self._runner, self._run.batches_per_step):
            self._report.problems.setdefault(kind, where + text)

    def _compare_in_sequence(
        self, batches: Sequence[Any], shards: list[Shard], grads: Grads
    ) -> bool:
        synced = [
            x.master for x in self._runner.replicas.norms if self._runner.sync_bn.is_synced(x)
        ]
        is_mixed = len({device.type for device in self._runner.replicas.devices}) > 1
        with reference.undone(self._learner), ExitStack() as stack:
            # One device can't sync batches that come in sequence, and would advance a spectral
            # norm once for each of them.
            stateful = [*synced, *reference.spectral_norms(self._learner)]
            if stateful and len(shards) > 1:
                for layer in stateful:
                    layer.training = False
                if any(layer.running_mean is None for layer in synced):
                    return False
                _, grads = self._in_parallel(batches)
            drew, expected = self._alone(shards)
            if self._runner.has_called_collectives and len(shards) > 1:
                self._note(
                    "The replicas share values through dp.all_gather or dp.all_sum, so the batches "
                    "were not compared in sequence."
                )
                return drew
            if drew and is_mixed:  # each type of device draws other numbers from the same seed
                stack.enter_context(self._without_dropout())
                _, grads = self._in_parallel(batches)
                still_draws, expected = self._alone(shards)
                if still_draws:
                    self._note(
                        "The step function is random even in eval mode, and device types differ."
                    )
                    return True
            difference = _difference(grads, expected)
            self._report.in_sequence = max(self._report.in_sequence or 0, difference)
            self._differs_in_sequence |= not self._is_rounding(difference, shards, expected)
        return drew

    def _compare_as_one_batch(self, batches: Sequence[Any], grads: Grads | None) -> None:
        whole = reference.as_one(batches)
        if whole is None:
            return self._note(
                "The batches differ in shape, so they were not compared as one, and a wrong count "
                "would go unnoticed. For that comparison, pass batches that are padded alike."
            )
        shards, is_random = [Shard(whole, 1)], grads is None
        with reference.undone(self._learner), ExitStack() as stack:
            try:
                if grads is None:  # one batch would draw other dropout masks
                    stack.enter_context(self._without_dropout())
                    _, grads = self._in_parallel(batches)
                drew, expected = self._alone(shards)
            except Exception as error:
                return self._note(f"The step function can't take the batches as one ({error!r}).")
            if drew:
                return self._note(
                    "The step function is random even in eval mode, so the batches were not "
                    "compared as one, and a wrong count would go unnoticed. For that comparison, "
                    "put the random numbers into the batch."
                )
            if is_random:
                self._note(
                    "The model draws random numbers, so it was compared as one batch in eval mode."
                    + _OTHER_DRAWS * self._runner.sharder.split
                )
            difference = _difference(grads, expected)
            self._report.as_one_batch = max(self._report.as_one_batch or 0, difference)
            self._was_compared_as_one |= not is_random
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
            with reference.undone(self._learner):
                reference.nudge_weights(self._learner, seed=trial)
                noise = _difference(self._alone(shards)[1], expected)
            if difference <= _NOISE_MARGIN * noise < math.inf:
                self._noise = max(self._noise, noise)
                return True
        return False

    def _in_parallel(self, batches: Sequence[Any]) -> tuple[StepResult, Grads]:
        with reference.undone(self._learner):
            result = self._step.gradient(batches, StepOptions((self._run.seed, 0)))
            return result, self._grads()

    def _alone(self, shards: Sequence[Shard]) -> tuple[bool, Grads]:
        run, device = self._run, self._runner.replicas.devices[0]
        with reference.undone(self._learner):
            self._learner.zero_grad()
            shards = cloned(shards)
            drew = reference.backward_alone(
                run.learner, self._plan.function, shards, device, (run.seed, 0)
            )
            return drew, self._grads()

    def _grads(self) -> Grads:
        return {name: x.grad for name, x in self._trainable.items() if x.grad is not None}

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
